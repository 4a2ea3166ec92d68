// Prepares the operations that an owner runs on the lines of whole matrices.
#pragma once

#include "src/devices/cuda/elementwise.hpp"

namespace muon::cuda {

std::unique_ptr<Sequence> prepare(const MeasureLines& work, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const WeighLines& work, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const MoveLines& work, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const KeepNeurons& work, const Preparation& setup);

}  // namespace muon::cuda
