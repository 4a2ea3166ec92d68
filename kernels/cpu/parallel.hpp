// How a kernel spreads its tasks over threads, without knowing whose they are.
#pragma once

#include <cstdint>

namespace muon::cpu {

// A borrowed callable. `seat` numbers the threads that work on one set of tasks, from 0.
struct Task {
  void (*call)(const void* body, int64_t index, int64_t seat);
  const void* body;
};

class Parallel {
 public:
  Parallel() = default;
  Parallel(const Parallel&) = delete;
  Parallel& operator=(const Parallel&) = delete;
  virtual ~Parallel() = default;

  [[nodiscard]] virtual int32_t num_threads() const = 0;

  // Calls body(index, seat) for each index below `count`, on at most `seats` threads, and returns
  // when all are done. The body must not throw. It may itself call this.
  template <typename Body>
  void for_each(int64_t count, int64_t seats, const Body& body) {
    const Task task{[](const void* erased, int64_t index, int64_t seat) {
                      (*static_cast<const Body*>(erased))(index, seat);
                    },
                    &body};
    if (count > 1 && seats > 1 && num_threads() > 1) {
      share(count, seats, task);
    } else {
      for (int64_t index = 0; index < count; ++index) task.call(task.body, index, 0);
    }
  }

  template <typename Body>
  void for_each(int64_t count, const Body& body) {
    for_each(count, count, [&](int64_t index, int64_t /*seat*/) { body(index); });
  }

 private:
  virtual void share(int64_t count, int64_t seats, Task task) = 0;
};

}  // namespace muon::cpu
