// NCCL between the processes of one host. A call only joins its stream's queue, and there waits for its peers.
// It then takes 20 µs plus its bytes at FAKE_LINK_GBPS. Data moves only in messages of up to MAX_BYTES.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "streams.h"

namespace {

constexpr int MAX_RANKS = 16;
constexpr size_t MAX_BYTES = 1 << 18;
enum Reduction { SUM, PRODUCT, MAX, MIN, AVERAGE };
enum Dtype { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };

struct UniqueId {
  char text[128];
};

// Messages from one rank to another, one at a time. The times are those of the two streams' clocks.
struct Mailbox {
  std::atomic<long> sent, taken, sent_at, taken_at;
  char data[MAX_BYTES];
};

// What the ranks of a communicator share, in a mapped file.
struct Shared {
  std::atomic<long> joined, connected[MAX_RANKS], arrived[MAX_RANKS], left[MAX_RANKS], arrived_at[MAX_RANKS];
  char data[MAX_RANKS][MAX_BYTES];
  Mailbox mailboxes[MAX_RANKS][MAX_RANKS];
};

struct Comm {
  Shared* shared;
  std::string name;
  int rank, size, splits = 0;
  long collectives = 0;
  Stamp last_call;  // NCCL runs the calls of one communicator in order, whatever their streams
  std::atomic<bool> aborted{false};

  // False if the communicator was aborted first.
  bool wait_until(std::function<bool()> ready) {
    while (!ready() && !aborted) sleep_ns(100'000);
    return !aborted;
  }

  bool barrier(std::atomic<long>* counts, long number) {
    counts[rank] = number;
    return wait_until([&] { return std::all_of(counts, counts + size, [&](auto& own) { return own >= number; }); });
  }
};

struct Message {
  Comm* comm;
  void* stream;
  char* data;
  size_t bytes;
  int peer;
  bool is_send;
  long number = 0;
};

thread_local int group_depth;
thread_local std::vector<Message> batch;

size_t width(int dtype) {
  constexpr size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return dtype <= BFLOAT16 ? widths[dtype] : 1;
}

long transfer_ns(size_t bytes) {
  const char* gbps = getenv("FAKE_LINK_GBPS");
  return 20'000 + bytes * 8 / (gbps ? atof(gbps) : 80);
}

int enqueue(Comm* comm, void* handle, Task call) {
  Stream* stream = stream_of(handle);
  if (!stream->capturing()) stream->wait_for(comm->last_call);
  stream->push([=](long& clock) {
    call(clock);
    if (comm->aborted) clock = now_ns();
  });
  if (!stream->capturing()) comm->last_call = stream->stamp();
  return 0;
}

// Each rank offers `bytes` of input, `deliver` computes its output from all offers, and `moved` bytes set the time.
int collective(Comm* comm, void* stream, const void* input, size_t bytes, size_t moved, std::function<void()> deliver) {
  return enqueue(comm, stream, [=](long& clock) {
    Shared& shared = *comm->shared;
    long number = ++comm->collectives;
    if (input && bytes <= MAX_BYTES) memcpy(shared.data[comm->rank], input, bytes);
    shared.arrived_at[comm->rank] = clock;
    if (!comm->barrier(shared.arrived, number)) return;
    if (bytes <= MAX_BYTES) deliver();
    clock = *std::max_element(shared.arrived_at, shared.arrived_at + comm->size) + transfer_ns(moved);
    comm->barrier(shared.left, number);
  });
}

template <class T>
void reduce_as(Comm* comm, T* output, size_t first, size_t count, int op) {
  for (size_t i = 0; i < count; i++) {
    T value = ((T*)comm->shared->data[0])[first + i];
    for (int rank = 1; rank < comm->size; rank++) {
      T other = ((T*)comm->shared->data[rank])[first + i];
      if (op == PRODUCT) value *= other;
      else if (op == MAX) value = std::max(value, other);
      else if (op == MIN) value = std::min(value, other);
      else value += other;
    }
    output[i] = op == AVERAGE ? value / comm->size : value;
  }
}

void reduce(Comm* comm, void* output, size_t first, size_t count, int dtype, int op) {
  if (dtype <= UINT8) reduce_as(comm, (uint8_t*)output, first, count, op);
  if (dtype == INT32) reduce_as(comm, (int32_t*)output, first, count, op);
  if (dtype == INT64) reduce_as(comm, (int64_t*)output, first, count, op);
  if (dtype == FLOAT32) reduce_as(comm, (float*)output, first, count, op);
  if (dtype == FLOAT64) reduce_as(comm, (double*)output, first, count, op);
}

// Take a message one step further, and say whether it is done. A send ends only when it has been received.
bool advance(Message& message, long began, long& clock) {
  auto& mailboxes = message.comm->shared->mailboxes;
  int rank = message.comm->rank;
  size_t copied = message.bytes <= MAX_BYTES ? message.bytes : 0;
  Mailbox& box = message.is_send ? mailboxes[rank][message.peer] : mailboxes[message.peer][rank];
  if (message.is_send) {
    if (!message.number && box.taken == box.sent) {
      memcpy(box.data, message.data, copied);
      box.sent_at = began;
      message.number = ++box.sent;
    }
    if (!message.number || box.taken < message.number) return false;
    clock = std::max(clock, box.taken_at.load());
    return true;
  }
  if (box.taken == box.sent) return false;
  memcpy(message.data, box.data, copied);
  clock = std::max(clock, box.taken_at = std::max(began, box.sent_at.load()) + transfer_ns(message.bytes));
  ++box.taken;
  return true;
}

int flush_batch() {
  if (group_depth || batch.empty()) return 0;
  Comm* comm = batch[0].comm;
  enqueue(comm, batch[0].stream, [comm, messages = batch](long& clock) {
    std::vector left(messages);
    long began = clock;
    comm->wait_until([&] {
      std::erase_if(left, [&](Message& message) { return advance(message, began, clock); });
      return left.empty();
    });
  });
  batch.clear();
  return 0;
}

Comm* join(std::string name, int size, int rank) {
  int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared))) abort();
  auto* shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (++shared->joined == size) shm_unlink(name.c_str());
  auto* comm = new Comm{shared, name, rank, size};
  comm->wait_until([=] { return shared->joined == size; });
  return comm;
}

}  // namespace

extern "C" {

// Communicators

int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  snprintf(id->text, sizeof id->text, "/fake-nccl-%d-%ld", getpid(), now_ns());
  return 0;
}

int ncclCommInitRank(Comm** comm, int size, UniqueId id, int rank) { *comm = join(id.text, size, rank); return 0; }
int ncclCommInitRankConfig(Comm** comm, int size, UniqueId id, int rank) { return ncclCommInitRank(comm, size, id, rank); }
int ncclCommInitRankScalable(Comm** comm, int size, int rank, int, UniqueId* ids) { return ncclCommInitRank(comm, size, *ids, rank); }
int ncclCommCount(Comm* comm, int* size) { *size = comm->size; return 0; }
int ncclCommUserRank(Comm* comm, int* rank) { *rank = comm->rank; return 0; }
int ncclCommGetAsyncError(Comm*, int* error) { *error = 0; return 0; }
int ncclCommAbort(Comm* comm) { comm->aborted = true; return 0; }  // its kernels then end, as NCCL's do
int ncclCommRevoke(Comm* comm) { return ncclCommAbort(comm); }
int ncclCommFinalize(Comm* comm) { await(comm->last_call); return 0; }
int ncclCommDestroy(Comm* comm) { return ncclCommFinalize(comm); }
int ncclCommRegister(Comm*, void* buffer, size_t, void** handle) { *handle = buffer; return 0; }
int ncclCommDeregister() { return 0; }
int ncclRedOpCreatePreMulSum(int* op) { *op = SUM; return 0; }
int ncclRedOpDestroy() { return 0; }

// Sends and receives

int ncclGroupStart() { ++group_depth; return 0; }
int ncclGroupEnd() { --group_depth; return flush_batch(); }

int ncclSend(char* data, size_t count, int dtype, int peer, Comm* comm, void* stream) {
  batch.push_back({comm, stream, data, count * width(dtype), peer, true});
  return flush_batch();
}

int ncclRecv(char* data, size_t count, int dtype, int peer, Comm* comm, void* stream) {
  batch.push_back({comm, stream, data, count * width(dtype), peer, false});
  return flush_batch();
}

// Collectives. A negative root stands for every rank.

int ncclReduce(void* input, void* output, size_t count, int dtype, int op, int root, Comm* comm, void* stream) {
  size_t bytes = count * width(dtype);
  return collective(comm, stream, input, bytes, bytes, [=] {
    if (root < 0 || root == comm->rank) reduce(comm, output, 0, count, dtype, op);
  });
}

// NCCL connects an algorithm at its first use, on the host. A small all-reduce is the first to use the tree.
int ncclAllReduce(void* input, void* output, size_t count, int dtype, int op, Comm* comm, void* stream) {
  comm->barrier(comm->shared->connected, 1);
  return ncclReduce(input, output, count, dtype, op, -1, comm, stream);
}

int ncclReduceScatter(void* input, void* output, size_t count, int dtype, int op, Comm* comm, void* stream) {
  size_t bytes = count * width(dtype) * comm->size;
  return collective(comm, stream, input, bytes, bytes, [=] { reduce(comm, output, count * comm->rank, count, dtype, op); });
}

int ncclBroadcast(void* input, void* output, size_t count, int dtype, int root, Comm* comm, void* stream) {
  size_t bytes = count * width(dtype);
  return collective(comm, stream, comm->rank == root ? input : nullptr, bytes, bytes, [=] {
    memcpy(output, comm->shared->data[root], bytes);
  });
}

int ncclBcast(void* data, size_t count, int dtype, int root, Comm* comm, void* stream) {
  return ncclBroadcast(data, data, count, dtype, root, comm, stream);
}

int ncclGather(void* input, char* output, size_t count, int dtype, int root, Comm* comm, void* stream) {
  size_t bytes = count * width(dtype);
  return collective(comm, stream, input, bytes, bytes * comm->size, [=] {
    if (root >= 0 && root != comm->rank) return;
    for (int rank = 0; rank < comm->size; rank++) memcpy(output + rank * bytes, comm->shared->data[rank], bytes);
  });
}

int ncclAllGather(void* input, char* output, size_t count, int dtype, Comm* comm, void* stream) {
  return ncclGather(input, output, count, dtype, -1, comm, stream);
}

int ncclAlltoAll(void* input, char* output, size_t count, int dtype, Comm* comm, void* stream) {
  size_t part = count * width(dtype);
  return collective(comm, stream, input, part * comm->size, part * comm->size, [=] {
    for (int rank = 0; rank < comm->size; rank++)
      memcpy(output + rank * part, comm->shared->data[rank] + comm->rank * part, part);
  });
}

int ncclCommSplit(Comm* comm, int color, int key, Comm** made) {
  struct Choice {
    int color, key;
  } own{color, key}, all[MAX_RANKS];
  ncclAllGather(&own, (char*)all, 2, INT32, comm, nullptr);
  await(comm->last_call);
  int size = 0, rank = 0;
  for (int other = 0; other < comm->size; other++) {
    if (all[other].color != color) continue;
    size++;
    rank += std::pair(all[other].key, other) < std::pair(key, comm->rank);
  }
  std::string name = comm->name + "-" + std::to_string(comm->splits++) + "." + std::to_string(color);
  *made = color < 0 ? nullptr : join(name, size, rank);
  return 0;
}
}
