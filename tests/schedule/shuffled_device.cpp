#include "tests/schedule/shuffled_device.hpp"

#include <deque>
#include <set>

#include "src/api/handles.hpp"

namespace muon::test {
namespace {

struct PoisoningKernel : Kernel {
  std::unique_ptr<Kernel> inner;
  std::span<std::byte> scratch;
};

class ShuffledQueue : public Queue {
 public:
  ShuffledQueue(std::unique_ptr<Queue> inner, Random random, bool ignores_waits)
      : inner_(std::move(inner)), random_(random), ignores_waits_(ignores_waits) {}

  std::unique_ptr<Kernel> prepare(const Work& work, const Memory& memory) override {
    auto kernel = std::make_unique<PoisoningKernel>();
    kernel->inner = inner_->prepare(work, memory);
    if (const auto* batch = std::get_if<Orthogonalize>(&work)) {
      const Lane lane = lane_of(kCpuProfile, batch->precision, batch->n(), batch->m());
      kernel->scratch = {memory.at(Space::kWorkspace, batch->scratch),
                         static_cast<size_t>(batch->lanes * lane.bytes())};
    }
    return kernel;
  }

  void start(int32_t /*num_events*/, bool timed) override { inner_->start(0, timed); }
  void follow(void* /*caller*/) override {}

  void upload(Stream stream, std::byte* target, std::span<const std::byte> bytes) override {
    hold(stream, [this, target, copy = std::vector(bytes.begin(), bytes.end())] {
      inner_->upload(Stream::kCompute, target, copy);
    });
  }

  void launch(Stream stream, Kernel& kernel, Label label) override {
    hold(stream, [this, &own = static_cast<PoisoningKernel&>(kernel), label] {
      if (!own.scratch.empty()) {
        inner_->upload(Stream::kCompute, own.scratch.data(),
                       std::vector(own.scratch.size(), std::byte{0xff}));
      }
      inner_->launch(Stream::kCompute, *own.inner, label);
    });
  }

  void communicate(Stream stream, const std::function<void(void*)>& call, Label label) override {
    hold(stream, [this, &call, label] { inner_->communicate(Stream::kCompute, call, label); });
  }

  void record(Stream stream, int32_t event) override {
    hold(stream, [this, event] { recorded_.insert(event); });
  }

  void wait(Stream stream, int32_t event) override {
    if (!ignores_waits_) hold(stream, [] {}, event);
  }

  // Everything goes to one stream of the real queue, which keeps the order that is drawn here.
  std::shared_ptr<Completion> finish(void* caller, std::span<const std::byte> result) override {
    const double compute_first = random_.pick({0.0, 0.2, 0.5, 0.8, 1.0});
    while (!held_[0].empty() || !held_[1].empty()) {
      size_t stream = random_.chance(compute_first) ? 0 : 1;
      if (!is_ready(stream)) stream = 1 - stream;
      if (!is_ready(stream)) fail(MUON_ERROR_INTERNAL, "the streams wait for each other");
      held_[stream].front().queue();
      held_[stream].pop_front();
    }
    recorded_.clear();
    return inner_->finish(caller, result);
  }

  void drain() noexcept override { inner_->drain(); }

 private:
  struct Held {
    std::function<void()> queue;
    int32_t needs = kNone;
  };

  void hold(Stream stream, std::function<void()> queue, int32_t needs = kNone) {
    held_[static_cast<size_t>(stream)].push_back({std::move(queue), needs});
  }

  [[nodiscard]] bool is_ready(size_t stream) const {
    if (held_[stream].empty()) return false;
    const int32_t needs = held_[stream].front().needs;
    return needs == kNone || recorded_.contains(needs);
  }

  std::unique_ptr<Queue> inner_;
  Random random_;
  bool ignores_waits_;
  std::array<std::deque<Held>, kNumStreams> held_;
  std::set<int32_t> recorded_;
};

class ShuffledDevice : public Device {
 public:
  ShuffledDevice(std::shared_ptr<Device> inner, Random random, bool ignores_waits)
      : inner_(std::move(inner)), random_(random), ignores_waits_(ignores_waits) {}

  [[nodiscard]] int32_t index() const override { return inner_->index(); }
  [[nodiscard]] int32_t num_threads() const override { return inner_->num_threads(); }
  void set_num_threads(int32_t count) override { inner_->set_num_threads(count); }
  std::shared_ptr<std::byte> allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  void copy(void* target, const void* source, int64_t bytes, void* stream) override {
    inner_->copy(target, source, bytes, stream);
  }
  void synchronize() override { inner_->synchronize(); }
  void check_pointer(const void* pointer) override { inner_->check_pointer(pointer); }
  std::unique_ptr<Queue> open_queue(const QueueOptions& options) override {
    return std::make_unique<ShuffledQueue>(inner_->open_queue(options), random_, ignores_waits_);
  }

 private:
  std::shared_ptr<Device> inner_;
  Random random_;
  bool ignores_waits_;
};

}  // namespace

void ShuffledBackend::run(muon_mesh_desc desc, int num_ranks, const RankBody& body) {
  Backend::run(desc, num_ranks, [&](muon_mesh* mesh) {
    Context& context = *mesh->context;
    const Random random{seed_, static_cast<uint64_t>(context.rank)};
    context.device = std::make_shared<ShuffledDevice>(context.device, random, ignores_waits_);
    body(mesh);
  });
}

}  // namespace muon::test
