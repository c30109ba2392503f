// The part of NVML that gives a GPU's readings. They are whatever a test has set with fake_set_reading.
#include <unistd.h>

#include <atomic>
#include <map>
#include <string>

namespace {

constexpr int kNotSupported = 3, kInsufficientSize = 7;

// A negative reading is one that the GPU does not support. Until a test sets them, it is one without GPM.
auto& readings = *new std::map<std::string, std::atomic<long>>([] {
  std::map<std::string, std::atomic<long>> table;
  for (auto name : {"GRAPHICS_UTIL", "ANY_TENSOR_UTIL", "FP32_UTIL", "others"}) table[name] = -1;
  table["clock"] = table["max_clock"] = 1980;
  table["temperature"] = 50;
  table["throttle_reasons"] = 0;
  table["processes"] = 1;
  return table;
}());

template <class Number>
int give(const char* name, Number* value) {
  long reading = readings.at(name);
  *value = reading;
  return reading < 0 ? kNotSupported : 0;
}

struct ProcessUse {
  unsigned pid;
  unsigned long long moment;
  unsigned cores, memory, encoder, decoder;
};
struct Metric {
  unsigned id;
  int status;
  double value;
  const char* names[3];
};
struct MetricsRequest {
  unsigned version, count;
  void *before, *after;
  Metric metrics[];
};

}  // namespace

extern "C" {

void fake_set_reading(const char* name, long value) { readings.at(name) = value; }

int nvmlInitWithFlags() { return 0; }
int nvmlDeviceGetHandleByUUID(const char*, void** gpu) { *gpu = &readings; return 0; }
int nvmlDeviceGetClockInfo(void*, int, unsigned* mhz) { return give("clock", mhz); }
int nvmlDeviceGetMaxClockInfo(void*, int, unsigned* mhz) { return give("max_clock", mhz); }
int nvmlDeviceGetTemperature(void*, int, unsigned* degrees) { return give("temperature", degrees); }
int nvmlDeviceGetCurrentClocksThrottleReasons(void*, unsigned long long* bits) { return give("throttle_reasons", bits); }
int nvmlDeviceGetUtilizationRates(void*, unsigned* rates) { return give("GRAPHICS_UTIL", rates); }

int nvmlDeviceGetComputeRunningProcesses_v3(void*, unsigned* count, void* listed) {
  give("processes", count);
  return listed || !*count ? 0 : kInsufficientSize;
}

int nvmlDeviceGetProcessUtilization(void*, ProcessUse* samples, unsigned* count, unsigned long long since) {
  unsigned theirs;
  if (int error = give("others", &theirs)) return error;
  *count = 2;
  if (!samples) return kInsufficientSize;
  samples[0] = {unsigned(getpid()), since + 1, 100 - theirs};
  samples[1] = {1, since + 1, theirs};
  return 0;
}

int nvmlGpmSampleAlloc(void** sample) { *sample = &readings; return 0; }
int nvmlGpmSampleGet() { return readings.at("FP32_UTIL") < 0 ? kNotSupported : 0; }

int nvmlGpmMetricsGet(MetricsRequest* request) {
  static const std::map<unsigned, const char*> names{{1, "GRAPHICS_UTIL"}, {5, "ANY_TENSOR_UTIL"}, {12, "FP32_UTIL"}};
  for (Metric* own = request->metrics; own < request->metrics + request->count; own++)
    own->status = names.count(own->id) ? give(names.at(own->id), &own->value) : kNotSupported;
  return 0;
}
}
