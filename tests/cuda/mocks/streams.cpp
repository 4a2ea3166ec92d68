// A mock of the CUDA runtime's streams, events and graphs.
#include <algorithm>
#include <utility>

#include "tests/cuda/mocks/cudart.hpp"

using mocks::Call;
using mocks::Capture;
using mocks::Machine;
using mocks::Node;
using mocks::Nodes;

struct CUevent_st {
  int gpu = 0;
  bool timed = false;
  Nodes after;
  bool captured = false;
  std::weak_ptr<Capture> capture;
};

struct CUgraph_st {
  Capture capture;
};

struct CUgraphExec_st {
  Capture capture;
  std::map<size_t, size_t> lanes;  // For each captured stream's lane, one of its own.
  Nodes last_launch;
};

cudaStreamCaptureMode& mocks::capture_mode() {
  thread_local cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  return mode;
}

namespace {

void append(Nodes& nodes, const Nodes& more) {
  for (const auto& node : more) {
    if (std::ranges::find(nodes, node) == nodes.end()) nodes.push_back(node);
  }
  // Of two queued operations of one stream, the later stands for both.
  const Nodes all = nodes;
  std::erase_if(nodes, [&](const auto& node) {
    return !node->clock.empty() && std::ranges::any_of(all, [&](const auto& other) {
      return other->lane == node->lane && other->clock[node->lane] > node->clock[node->lane];
    });
  });
}

cudaError_t query(Call& call, const Nodes& targets) {
  if (!call.allowed_in_capture("a query")) return cudaErrorStreamCaptureUnsupported;
  if (call->faulty) return cudaErrorIllegalAddress;
  return call->poll(targets) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t spoil(Call& call, cudaStream_t stream, const std::string& rule) {
  if (stream->capture) stream->capture->spoiled = true;
  return call.refuse(rule);
}

bool is_spoiled(cudaStream_t stream) { return stream->capture && stream->capture->spoiled; }

bool leads_to_all(const Nodes& tail, const Nodes& nodes) {
  std::set<const Node*> reached;
  for (const auto& node : tail) reached.insert(node.get());
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!reached.contains(node->get())) return false;
    for (const auto& earlier : (*node)->after) reached.insert(earlier.get());
  }
  return true;
}

}  // namespace

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// Only the tests call this one.
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  const cudaError_t result = cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, 0);
  if (const Call call; result == cudaSuccess) (*stream)->blocking = true;
  return result;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  Call call;
  if (flags != cudaStreamNonBlocking) return call.refuse("a stream that waits for the default one");
  if (call->fails()) return cudaErrorMemoryAllocation;
  *stream = new CUstream_st{.gpu = Machine::current_gpu(), .lane = call->take_lane()};
  call->streams.insert(*stream);
  call->created();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Call call;
  if (call->streams.erase(stream) == 0) return call.refuse("destroying what is not a stream");
  call->free_lane(stream->lane);
  call->released();
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Call call;
  stream = call->resolve(stream);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (stream->capture) return spoil(call, stream, "waiting for a stream that is capturing");
  if (!call.allowed_in_capture("a wait")) return cudaErrorStreamCaptureUnsupported;
  return call.wait(stream->tail);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Call call;
  stream = call->resolve(stream);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (stream->capture) return spoil(call, stream, "querying a stream that is capturing");
  return query(call, stream->tail);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  Call call;
  if (call->fails()) return cudaErrorMemoryAllocation;
  *event = new CUevent_st{Machine::current_gpu(), (flags & cudaEventDisableTiming) == 0};
  call->created();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Call call;
  call->released();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Call call;
  stream = call->resolve(stream);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (event->gpu != stream->gpu) return call.refuse("an event recorded on another GPU's stream");
  if (call->fails()) return cudaErrorUnknown;
  if (is_spoiled(stream)) return cudaErrorStreamCaptureInvalidated;
  if (event->timed) call->enqueue(stream, "a timestamp", [] { return true; });
  event->captured = stream->capture != nullptr;
  event->capture = stream->capture;
  event->after = stream->capture ? stream->captured_tail : stream->tail;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  Call call;
  stream = call->resolve(stream);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (call->fails()) return cudaErrorUnknown;
  if (is_spoiled(stream)) return cudaErrorStreamCaptureInvalidated;
  if (Machine::count_down(call->dropped_wait_in)) return cudaSuccess;
  if (!event->captured) {
    if (stream->capture) return spoil(call, stream, "a capture waits for an event from outside it");
    append(stream->tail, event->after);
    return cudaSuccess;
  }
  const std::shared_ptr<Capture> capture = event->capture.lock();
  if (!capture || (stream->capture && stream->capture != capture)) {
    return spoil(call, stream, "a wait for an event of another capture");
  }
  stream->capture = capture;
  append(stream->captured_tail, event->after);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Call call;
  if (event->captured) return call.refuse("querying an event that was recorded in a capture");
  return query(call, event->after);
}

// Time passes by a microsecond for each operation.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Call call;
  for (cudaEvent_t event : {start, end}) {
    if (!event->timed || event->captured || event->after.empty() || !event->after[0]->done) {
      return call.refuse("the time of an event that has none");
    }
  }
  *milliseconds = static_cast<float>(end->after[0]->end_time - start->after[0]->end_time) * 1e-3F;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mocks::capture_mode());
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Call call;
  if (stream == nullptr && call->blocking_capturer() != nullptr)
    return cudaErrorStreamCaptureImplicit;
  stream = call->resolve(stream);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  *status = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (is_spoiled(stream)) *status = cudaStreamCaptureStatusInvalidated;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Call call;
  if (!call->streams.contains(stream) || stream->capture) {
    return call.refuse("a capture begun on a stream that cannot have one");
  }
  if (call->fails()) return cudaErrorUnknown;
  stream->capture = std::make_shared<Capture>(
      Capture{.origin = stream, .strict = mode == cudaStreamCaptureModeGlobal});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Call call;
  *graph = nullptr;
  const std::shared_ptr<Capture> capture = stream->capture;
  if (!capture || capture->origin != stream) return call.refuse("ending a capture not begun here");
  const bool joined = leads_to_all(stream->captured_tail, capture->nodes);
  for (cudaStream_t member : call->streams) {
    if (member->capture != capture) continue;
    member->capture.reset();
    member->captured_tail.clear();
  }
  if (capture->spoiled) return cudaErrorStreamCaptureInvalidated;
  if (!joined) return cudaErrorStreamCaptureUnjoined;
  *graph = new CUgraph_st{std::move(*capture)};
  call->created();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  Call call;
  delete graph;
  call->released();
  call->changed.notify_all();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  Call call;
  if (call->fails()) return cudaErrorMemoryAllocation;
  *executable = new CUgraphExec_st{graph->capture};
  for (const auto& node : graph->capture.nodes) {
    auto& lanes = (*executable)->lanes;
    if (!lanes.contains(node->lane)) lanes[node->lane] = call->take_lane();
  }
  call->created();
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  Call call;
  for (const auto& [captured, own] : executable->lanes) call->free_lane(own);
  delete executable;
  call->released();
  call->changed.notify_all();
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Call call;
  stream = call->resolve(stream);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (stream->capture) return spoil(call, stream, "a graph launched into a capture");
  if (call->fails()) return cudaErrorUnknown;
  ++call->counters.graph_launches;
  Nodes before = stream->tail;
  append(before, executable->last_launch);
  std::map<const Node*, std::shared_ptr<Node>> copies;
  for (const auto& node : executable->capture.nodes) {
    auto copy = std::make_shared<Node>(Node{.name = node->name,
                                            .run = node->run,
                                            .eager = node->eager,
                                            .gpu = node->gpu,
                                            .lane = executable->lanes.at(node->lane)});
    Nodes after = node->after.empty() ? before : Nodes{};
    for (const auto& earlier : node->after) after.push_back(copies.at(earlier.get()));
    call->schedule(copy, after);
    append(stream->tail, {copy});
    copies[node.get()] = std::move(copy);
  }
  // What the graph retains is kept until this launch is over.
  const auto hold = [retained = executable->capture.retained] { return true; };
  call->enqueue(stream, "the end of a graph", hold, true);
  executable->last_launch = stream->tail;
  return cudaSuccess;
}
