#include "src/devices/cuda/queue.hpp"

#include <nvtx3/nvToolsExt.h>

#include <cstring>
#include <optional>

#include "src/base/environment.hpp"
#include "src/devices/cuda/completion.hpp"
#include "src/devices/cuda/elementwise.hpp"
#include "src/devices/cuda/lines.hpp"
#include "src/devices/cuda/orthogonalize.hpp"

namespace muon::cuda {
namespace {

// A range that Nsight shows. It costs next to nothing unless a profiler is attached.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange() { nvtxRangePop(); }
};

struct CudaGraph final : Graph {
  GraphExec executable;
};

// Fewer launches than this take the host no longer than a graph's does.
constexpr size_t kLaunchesWorthAGraph = 6;

// A capture makes another thread's cudaDeviceSynchronize fail. This lets a program that cannot be
// given MUON_STEP_NO_GRAPH do without the captures that it did not ask for.
bool graphs_from_environment() {
  const std::string text = environment("MUON_CUDA_GRAPHS");
  if (!text.empty() && text != "on" && text != "off") {
    refuse("MUON_CUDA_GRAPHS is '", text, "'; use on or off");
  }
  return text != "off";
}

// Uploads the first bytes, and returns the rest.
template <typename AnyKernel>
std::span<const std::byte> upload_piece(std::byte* target, std::span<const std::byte> bytes,
                                        cudaStream_t stream) {
  // Too large for the stack of every thread that a host may call from.
  const auto kernel = std::make_unique<AnyKernel>();
  kernel->target = reinterpret_cast<unsigned char*>(target);
  kernel->bytes = static_cast<int32_t>(std::min<size_t>(bytes.size(), AnyKernel::kBytes));
  std::memcpy(kernel->words, bytes.data(), kernel->bytes);
  launch_kernel(*kernel, ceil_div(kernel->bytes, AnyKernel::kBlockBytes), 1, stream);
  return bytes.subspan(kernel->bytes);
}

class CudaQueue final : public Queue {
 public:
  CudaQueue(int gpu, const QueueOptions& options, const Log& log)
      : gpu_(gpu),
        failure_(options.failure ? options.failure : std::make_shared<Failure>()),
        options_(options),
        log_(log),
        captures_unasked_(graphs_from_environment()),
        compute_(create_stream(gpu)),
        // Transfers go first when a multiprocessor comes free, or they would not overlap.
        transfer_(create_stream(gpu, true)),
        setup_(create_stream(gpu)),
        link_(create_event(gpu)),
        receipts_(std::make_shared<ReceiptPool>(gpu)) {}

  ~CudaQueue() override { drain(); }

  std::unique_ptr<Kernel> prepare(const Work& work, const Memory& memory) override {
    const OnGpu scope(gpu_);
    return std::visit([&](const auto& one) { return prepare_one(one, memory); }, work);
  }

  void start(int32_t num_events, bool timed) override {
    receipt_.reset();
    timed_ = false;
    captured_by_caller_ = false;
    replays_kernels_ = false;
    guard([&] {
      while (count_of(events_) < num_events) events_.push_back(create_event(gpu_));
      recorded_in_graph_.resize(events_.size());
      gather();
      receipt_ = receipts_->take();
      if (timed) receipt_->stopwatch.start(compute_.get());
      timed_ = timed;
      spread();
    });
  }

  void follow(void* caller) override {
    guard([&] {
      const auto source = static_cast<cudaStream_t>(caller);
      captured_by_caller_ = is_capturing(source);
      order_after(compute_.get(), source, link_.get());
      wait_for(transfer_.get(), link_);
    });
  }

  void upload(Stream stream, std::byte* target, std::span<const std::byte> bytes) override {
    unless_failed([&] {
      for (auto rest = bytes; !rest.empty();) {
        std::byte* next = target + (bytes.size() - rest.size());
        rest = rest.size() <= SmallUploadKernel::kBytes
                   ? upload_piece<SmallUploadKernel>(next, rest, stream_of(stream))
                   : upload_piece<LargeUploadKernel>(next, rest, stream_of(stream));
      }
    });
  }

  void launch(Stream stream, Kernel& kernel, Label label) override {
    auto& sequence = static_cast<Sequence&>(kernel);
    operate(stream, label, [&](cudaStream_t target) {
      if (sequence.compute_only && stream != Stream::kCompute) {
        fail(MUON_ERROR_INTERNAL, "products were scheduled off the compute stream");
      }
      const auto launch_all = [&] {
        for (const Launch& one : sequence.launches) one(target);
      };
      const bool replays = replays_kernels_ && sequence.launches.size() >= kLaunchesWorthAGraph;
      if (replays && ++sequence.offers == 2) {
        capture_unasked([&] { sequence.graph = record_graph(target, launch_all); });
      }
      if (!replays || !sequence.graph) return launch_all();
      check(cudaGraphLaunch(sequence.graph.get(), target), "cudaGraphLaunch");
    });
  }

  void communicate(Stream stream, const std::function<void(void*)>& call, Label label) override {
    operate(stream, label, call);
  }

  void record(Stream stream, int32_t event) override {
    unless_failed([&] {
      check(cudaEventRecord(events_.at(event).get(), stream_of(stream)), "cudaEventRecord");
      recorded_in_graph_[event] = building_graph_;
    });
  }

  void wait(Stream stream, int32_t event) override {
    unless_failed([&] {
      // CUDA allows no wait into or out of a graph, and replay() makes those unnecessary.
      if (recorded_in_graph_.at(event) == building_graph_)
        wait_for(stream_of(stream), events_[event]);
    });
  }

  std::shared_ptr<Completion> finish(void* caller, std::span<const std::byte> result) override {
    const auto waiter = static_cast<cudaStream_t>(caller);
    std::shared_ptr<Receipt> receipt = std::move(receipt_);
    timed_ = false;
    const bool queued = guard([&] {
      gather();
      if (is_capturing(waiter) || !receipt) {
        receipt.reset();
        order_after(waiter, compute_.get(), link_.get());
        if (!captured_by_caller_) drain();
        return;
      }
      if (!result.empty()) {
        receipt->bytes = static_cast<int64_t>(result.size());
        receipts_->reserve(*receipt, receipt->bytes);
        check(cudaMemcpyAsync(receipt->buffer.get(), result.data(), result.size(),
                              cudaMemcpyDeviceToHost, compute_.get()),
              "cudaMemcpyAsync");
      }
      order_after(waiter, compute_.get(), receipt->done.get());
    });
    if (!queued) {
      // No event marks this run's end, so it must be over before anyone is told.
      drain();
      receipt.reset();
    }
    return completion_of(gpu_, std::move(receipt), failure_);
  }

  void drain() noexcept override {
    release_on(gpu_, [this] {
      for (cudaStream_t stream :
           {transfer_.get(), compute_.get(), products_ ? products_->side_stream() : nullptr}) {
        // Waiting for a stream would spoil the caller's capture of it.
        cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
        if (stream != nullptr) cudaStreamIsCapturing(stream, &status);
        if (stream != nullptr && status == cudaStreamCaptureStatusNone) {
          cudaStreamSynchronize(stream);
        }
      }
    });
  }

  bool capturing(void* caller) override {
    const OnGpu scope(gpu_);
    return is_capturing(static_cast<cudaStream_t>(caller));
  }

  std::unique_ptr<Graph> capture(const std::function<void()>& body) override {
    auto graph = std::make_unique<CudaGraph>();
    const bool timed = std::exchange(timed_, false);
    unless_failed([&] {
      graph->executable = record_graph(compute_.get(), [&] {
        building_graph_ = true;
        guard([&] {
          spread();
          body();
        });
        building_graph_ = false;
        if (is_capturing(transfer_.get())) gather();
      });
    });
    timed_ = timed;
    return graph;
  }

  std::unique_ptr<Graph> try_capture(const std::function<void()>& body) override {
    std::unique_ptr<Graph> graph;
    capture_unasked([&] {
      graph = capture(body);
      if (!failure_->raised()) return;
      graph.reset();
      log_.write(MUON_LOG_INFO, "the step could not be captured as a CUDA graph; it runs without");
    });
    return graph;
  }

  void replay_kernels() override { replays_kernels_ = true; }

  void replay(Graph& graph) override {
    unless_failed([&] {
      const NvtxRange range("replay");
      gather();
      check(cudaGraphLaunch(static_cast<CudaGraph&>(graph).executable.get(), compute_.get()),
            "cudaGraphLaunch");
      log_.write(MUON_LOG_DEBUG, "replayed the step's CUDA graph");
      spread();
    });
  }

 private:
  std::unique_ptr<Kernel> prepare_one(const Orthogonalize& work, const Memory& memory) {
    if (!products_) products_.emplace(gpu_, compute_.get(), options_, log_);
    return cuda::prepare(work, memory, *products_);
  }

  template <typename AnyWork>
  std::unique_ptr<Kernel> prepare_one(const AnyWork& work, const Memory& memory) {
    return cuda::prepare(work, Preparation{gpu_, setup_.get(), memory});
  }

  [[nodiscard]] cudaStream_t stream_of(Stream stream) const {
    return stream == Stream::kCompute ? compute_.get() : transfer_.get();
  }

  static void wait_for(cudaStream_t stream, const Event& event) {
    check(cudaStreamWaitEvent(stream, event.get(), cudaEventWaitDefault), "cudaStreamWaitEvent");
  }

  // The compute stream follows the others.
  void gather() {
    order_after(compute_.get(), transfer_.get(), link_.get());
    if (failure_->raised() && products_ &&
        is_capturing(products_->side_stream()) == is_capturing(compute_.get())) {
      order_after(compute_.get(), products_->side_stream(), link_.get());
    }
  }

  // The transfer stream follows the compute stream.
  void spread() { order_after(transfer_.get(), compute_.get(), link_.get()); }

  // Runs `body` on the GPU, and returns whether it succeeded.
  template <typename Body>
  bool guard(const Body& body) noexcept {
    try {
      const OnGpu scope(gpu_);
      body();
      return true;
    } catch (...) {
      failure_->raise_current();
      return false;
    }
  }

  template <typename Body>
  void unless_failed(const Body& body) noexcept {
    if (!failure_->raised()) guard(body);
  }

  // Runs `body`, which only captures, with a Failure of its own that nobody hears of.
  template <typename Body>
  void capture_unasked(const Body& body) {
    if (!captures_unasked_) return;
    const std::shared_lock gate(capture_gate(gpu_), std::try_to_lock);
    if (!gate || failure_->raised()) return;
    std::shared_ptr<Failure> real = std::exchange(failure_, std::make_shared<Failure>());
    guard(body);
    failure_ = std::move(real);
  }

  // What `body` queues on `stream`, and on the streams that it forks. Null if it has failed.
  template <typename Body>
  GraphExec record_graph(cudaStream_t stream, const Body& body) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
    guard(body);
    cudaGraph_t nodes = nullptr;
    check(cudaStreamEndCapture(stream, &nodes), "cudaStreamEndCapture");
    const Owned<cudaGraph_t, cudaGraphDestroy> owned(nodes, {gpu_});
    if (failure_->raised()) return {};
    cudaGraphExec_t executable = nullptr;
    check(
        cudaGraphInstantiateWithFlags(&executable, nodes, cudaGraphInstantiateFlagUseNodePriority),
        "cudaGraphInstantiateWithFlags");
    return {executable, {gpu_}};
  }

  template <typename Body>
  void operate(Stream stream, Label label, const Body& body) noexcept {
    unless_failed([&] {
      const NvtxRange range(label.name);
      const bool timed = timed_ && !captured_by_caller_;
      if (timed) receipt_->stopwatch.begin(label.operation, stream_of(stream));
      about(label.name, [&] { body(stream_of(stream)); });
      if (timed) receipt_->stopwatch.end(stream_of(stream));
    });
  }

  int gpu_;
  std::shared_ptr<Failure> failure_;
  QueueOptions options_;
  Log log_;
  bool captures_unasked_;
  OwnedStream compute_;
  OwnedStream transfer_;
  OwnedStream setup_;  // For prepare(), which must not wait for a run.
  Event link_;
  std::vector<Event> events_;
  std::optional<Products> products_;
  std::shared_ptr<ReceiptPool> receipts_;
  std::shared_ptr<Receipt> receipt_;  // Of the open run.
  std::vector<bool> recorded_in_graph_;
  bool building_graph_ = false;
  bool timed_ = false;
  bool captured_by_caller_ = false;
  bool replays_kernels_ = false;
};

}  // namespace

std::unique_ptr<Queue> open_queue(int gpu, const QueueOptions& options, const Log& log) {
  const OnGpu scope(gpu);
  return std::make_unique<CudaQueue>(gpu, options, log);
}

}  // namespace muon::cuda
