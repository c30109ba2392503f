// Streams. Each is a thread that runs its queue in order, so the host runs ahead of it.
//
// A stream keeps its own clock, in nanoseconds on the host's monotonic scale. A task begins when the host has
// queued it and the task before it has ended, and moves that clock on by its length. The thread then sleeps until
// the real time has caught up. Events are stamped from the stream's clock, so a busy host does not stretch them.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

inline long now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
inline void sleep_ns(long ns) { std::this_thread::sleep_for(std::chrono::nanoseconds(ns)); }

using Task = std::function<void(long& clock)>;

// One recording of an event: the time at which its stream got there, or 0 until then.
using Stamp = std::shared_ptr<std::atomic<long>>;

inline long await(const Stamp& stamp) {
  while (stamp && !*stamp) sleep_ns(100'000);
  return stamp ? stamp->load() : 0;
}

// The tasks of every stream that took part in a capture. A replay runs them in the order of their capture.
struct Graph {
  std::vector<Task> tasks;
  int mode = 0;
  std::thread::id thread;
  std::atomic<bool> open{true}, invalidated{false};
};

class Stream {
 public:
  Graph* graph = nullptr;
  bool capturing() const { return graph && graph->open; }
  bool idle() const { return !pending_; }

  void push(Task task) {
    if (capturing()) return graph->tasks.push_back(std::move(task));
    std::lock_guard guard(lock_);
    if (!running_) std::thread([this] { run(); }).detach();
    running_ = true;
    queue_.emplace_back(now_ns(), std::move(task));
    ++pending_;
    changed_.notify_one();
  }

  Stamp stamp() {
    auto stamp = std::make_shared<std::atomic<long>>(0);
    if (idle()) *stamp = now_ns();
    else push([stamp](long& clock) { *stamp = clock; });
    return stamp;
  }

  void wait_for(Stamp stamp) {
    if (stamp) push([stamp](long& clock) { clock = std::max(clock, await(stamp)); });
  }

 private:
  void run() {
    for (long clock = 0;; --pending_) {
      std::unique_lock guard(lock_);
      changed_.wait(guard, [this] { return !queue_.empty(); });
      auto [queued_at, task] = std::move(queue_.front());
      queue_.pop_front();
      guard.unlock();
      clock = std::max(clock, queued_at);
      task(clock);
      sleep_ns(clock - now_ns());
    }
  }

  std::atomic<long> pending_{0};
  std::mutex lock_;
  std::condition_variable changed_;
  std::deque<std::pair<long, Task>> queue_;
  bool running_ = false;
};

Stream* stream_of(const void* handle);
