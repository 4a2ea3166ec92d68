#include "src/devices/cuda/lines.hpp"

namespace muon::cuda {
namespace {

// log2 of the chunks that a block moves.
constexpr int kMoveTileBits = 11;
// The neurons that a block keeps.
constexpr int64_t kKeptNeurons = 16384;

template <typename Number>
DeviceLists<Number> on_device(const Lists& lists, const Memory& memory) {
  if (!lists.given()) return {};
  return {memory.at<Number>(Space::kWorkspace, lists.offset),
          lists.stride / int64_t{sizeof(Number)}};
}

Operand batch_operand(const MatrixBatch& batch, Dtype wire, const Memory& memory) {
  return {memory.at(Space::kWorkspace, batch.offset),
          {0, batch.stride / size_of(wire), batch.columns, 1},
          wire};
}

// They live as long as the sequence. Null if there are none.
const NeuronSpan* upload_spans(const std::vector<NeuronSpan>& spans, Sequence& sequence,
                               const Preparation& setup) {
  if (spans.empty()) return nullptr;
  const int64_t bytes = std::ssize(spans) * int64_t{sizeof(NeuronSpan)};
  sequence.tables = allocate_device(setup.gpu, bytes);
  copy_and_wait(sequence.tables.get(), spans.data(), bytes, setup.stream);
  return reinterpret_cast<const NeuronSpan*>(sequence.tables.get());
}

}  // namespace

std::unique_ptr<Sequence> prepare(const MeasureLines& work, const Preparation& setup) {
  const MatrixBatch& batch = work.matrices;
  const int64_t blocks = work.by_columns ? ceil_div(batch.columns, MeasureKernel::kColumnsPerBlock)
                                         : ceil_div(batch.rows, MeasureKernel::kRowsPerBlock);
  const MeasureKernel kernel{.matrices = batch_operand(batch, work.wire, setup.memory),
                             .rows = batch.rows,
                             .columns = batch.columns,
                             .blocks = static_cast<uint32_t>(blocks),
                             .by_columns = work.by_columns,
                             .squares = work.squares,
                             .measures = on_device<double>(work.measures, setup.memory)};
  auto sequence = std::make_unique<Sequence>();
  sequence->launches.push_back(launch_of(kernel, blocks * work.count));
  return sequence;
}

std::unique_ptr<Sequence> prepare(const WeighLines& work, const Preparation& setup) {
  auto sequence = std::make_unique<Sequence>();
  const WeighKernel kernel{.weighing = work.weighing,
                           .renormalizes = work.renormalizes,
                           .lines = work.lines,
                           .chosen = work.chosen,
                           .length = work.length,
                           .measures = on_device<double>(work.measures, setup.memory),
                           .places = on_device<int32_t>(work.places, setup.memory),
                           .neurons = upload_spans(work.neurons, *sequence, setup),
                           .bindings = setup.memory.at<Binding>(Space::kArguments),
                           .decisions = setup.memory.at<Decision>(Space::kDecisions),
                           .table = setup.memory.at<float>(Space::kNeurons)};
  sequence->launches.push_back(launch_of(kernel, work.count));
  return sequence;
}

std::unique_ptr<Sequence> prepare(const MoveLines& work, const Preparation& setup) {
  const MoveKernel kernel{.tiling = tiling_of({1, work.count, work.whole.rows, work.whole.columns},
                                              kMoveTileBits, false),
                          .whole = batch_operand(work.whole, work.wire, setup.memory),
                          .chosen = batch_operand(work.chosen, work.wire, setup.memory),
                          .by_columns = work.by_columns,
                          .outwards = work.outwards,
                          .places = on_device<int32_t>(work.places, setup.memory),
                          .factors = on_device<double>(work.factors, setup.memory)};
  auto sequence = std::make_unique<Sequence>();
  sequence->launches.push_back(launch_of(kernel, kernel.tiling.count()));
  return sequence;
}

std::unique_ptr<Sequence> prepare(const KeepNeurons& work, const Preparation& setup) {
  std::vector<NeuronSpan> spans;
  for (const auto& [slot, in_tensor, in_table, length] : work.spans) {
    for (int64_t done = 0; done < length; done += kKeptNeurons) {
      spans.push_back(
          {slot, in_tensor + done, in_table + done, std::min(kKeptNeurons, length - done)});
    }
  }
  auto sequence = std::make_unique<Sequence>();
  const KeepKernel kernel{.spans = upload_spans(spans, *sequence, setup),
                          .bindings = setup.memory.at<Binding>(Space::kArguments),
                          .decisions = setup.memory.at<Decision>(Space::kDecisions),
                          .table = setup.memory.at<float>(Space::kNeurons)};
  sequence->launches.push_back(launch_of(kernel, std::ssize(spans)));
  return sequence;
}

}  // namespace muon::cuda
