#include "kernels/cpu/program.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/cpu/matrix.hpp"
#include "kernels/cpu/product.hpp"
#include "src/base/numbers.hpp"

namespace muon::cpu {
namespace {

class Machine {
 public:
  Machine(const Kernels& kernels, Parallel& parallel, const ProgramRun& run)
      : kernels_(kernels),
        parallel_(parallel),
        run_(run),
        n_(run.matrix.columns),
        long_tiles_(tiles_for(run.matrix.rows)),
        short_tiles_(tiles_for(n_)),
        sums_(reinterpret_cast<double*>(square(kSquareRegisters).data)) {}

  [[nodiscard]] double norm() const { return norm_; }

  void execute(const Instruction& op) {
    switch (op.opcode) {
      case Opcode::kLoad:
      case Opcode::kLoadSummed:
      case Opcode::kLoadPlain:
        load(op);
        break;
      case Opcode::kStore:
        store(wide(op.a), op.alpha);
        break;
      case Opcode::kStoreAdaptive:
        store(wide(op.a), op.alpha * dot_with_matrix(wide(op.a)));
        break;
      case Opcode::kGram:
        product(op, {square(op.target), wide(op.a), wide(op.a), {}}, true);
        break;
      case Opcode::kProduct:
        product(op, {square(op.target), square(op.a), square(op.b), square(op.c)}, true);
        break;
      case Opcode::kApply:
        product(op, {wide(op.target), wide(op.b), square(op.a), wide(op.c)}, false);
        break;
      case Opcode::kShift:
        shift(op);
        break;
      case Opcode::kUnitTrace:
        unit_trace(op);
        break;
      case Opcode::kRescale:
        rescale(op);
        break;
      case Opcode::kSumSquares:
        shared_sum() = dot_with_matrix({});
        break;
      case Opcode::kExport:
        write_matrix(kernels_, parallel_, square(op.a), 1, shared_matrix());
        break;
      case Opcode::kImport:
        read_matrix(parallel_, shared_matrix(), square(op.target));
        scale(square(op.target), square(op.target), 1);
        break;
    }
  }

 private:
  [[nodiscard]] Register wide(int index) const {
    if (index == kNoRegister) return {};
    float* first = reinterpret_cast<float*>(run_.lane);
    return {first + index * long_tiles_ * short_tiles_ * kTileSize, long_tiles_, short_tiles_};
  }

  [[nodiscard]] Register square(int index) const {
    if (index == kNoRegister) return {};
    float* first = wide(kWideRegisters).data;
    return {first + index * short_tiles_ * short_tiles_ * kTileSize, short_tiles_, short_tiles_};
  }

  [[nodiscard]] double& shared_sum() const { return *reinterpret_cast<double*>(run_.shared); }
  [[nodiscard]] Block shared_matrix() const { return {run_.shared, Dtype::kF32, n_, n_, n_, 1}; }

  // Calls visit(part, first tile, end tile) for parts that depend on `tiles` alone, and counts
  // them.
  template <typename Visit>
  int64_t for_each_part(int64_t tiles, const Visit& visit) {
    const int64_t length = std::max(kTilesPerTask, ceil_div(tiles, kMaxPartialSums));
    const int64_t parts = ceil_div(tiles, length);
    parallel_.for_each(parts, [&](int64_t part) {
      visit(part, part * length, std::min(tiles, (part + 1) * length));
    });
    return parts;
  }

  template <typename SumOf>
  double sum_over(int64_t tiles, const SumOf& sum_of) {
    const int64_t parts = for_each_part(
        tiles, [&](int64_t part, int64_t begin, int64_t end) { sums_[part] = sum_of(begin, end); });
    return std::accumulate(sums_, sums_ + parts, 0.0);
  }

  double dot(const Register& left, const Register& right) {
    return sum_over(left.num_tiles(), [&](int64_t begin, int64_t end) {
      return kernels_.dot(left.data + begin * kTileSize, right.data + begin * kTileSize,
                          (end - begin) * kTileSize);
    });
  }

  // <U, other>, or <U, U> if there is no other.
  double dot_with_matrix(const Register& other) {
    return sum_over(long_tiles_ * short_tiles_, [&](int64_t begin, int64_t end) {
      alignas(64) float tile[kTileSize];
      double sum = 0;
      for (int64_t index = begin; index < end; ++index) {
        read_tile(run_.matrix, index % long_tiles_, index / long_tiles_, tile);
        const float* factor = other.data != nullptr ? other.data + index * kTileSize : tile;
        sum += kernels_.dot(tile, factor, kTileSize);
      }
      return sum;
    });
  }

  [[nodiscard]] double trace(const Register& matrix) const {
    double sum = 0;
    for (int64_t i = 0; i < n_; ++i) sum += matrix.element(i, i);
    return sum;
  }

  void scale(const Register& source, const Register& target, double factor) {
    for_each_part(source.num_tiles(), [&](int64_t /*part*/, int64_t begin, int64_t end) {
      kernels_.scale(source.data + begin * kTileSize, target.data + begin * kTileSize,
                     (end - begin) * kTileSize, factor, run_.precision);
    });
  }

  void load(const Instruction& op) {
    const Register target = wide(op.target);
    read_matrix(parallel_, run_.matrix, target);
    double factor = op.alpha;
    if (op.opcode != Opcode::kLoadPlain) {
      norm_ = std::sqrt(op.opcode == Opcode::kLoad ? dot(target, target) : shared_sum());
      factor = load_factor(op, norm_);
    }
    scale(target, target, factor);
  }

  void store(const Register& source, double factor) {
    write_matrix(kernels_, parallel_, source, factor, run_.matrix);
  }

  void product(const Instruction& op, Product product, bool symmetric) {
    product.alpha = op.alpha;
    product.beta = op.beta;
    product.symmetric = symmetric;
    product.precision = run_.precision;
    multiply(kernels_, parallel_, product);
  }

  void shift(const Instruction& op) {
    const Register source = square(op.a);
    const Register target = square(op.target);
    scale(source, target, op.alpha);
    for (int64_t i = 0; i < n_; ++i) {
      const double value = static_cast<double>(op.alpha) * source.element(i, i) + op.beta;
      target.element(i, i) = round_to(run_.precision, static_cast<float>(value));
    }
  }

  void unit_trace(const Instruction& op) {
    const Register target = square(op.target);
    const double sum = trace(target);
    scale(target, target, sum > 0 ? op.alpha / sum : 0);
  }

  void rescale(const Instruction& op) {
    const Register target = wide(op.target);
    const Register gram = square(op.a);
    if (op.mode == MUON_PRECONDITION_AOL) {
      const int64_t seats = target.num_tiles() > kTilesPerTask ? short_tiles_ : 1;
      parallel_.for_each(short_tiles_, seats,
                         [&](int64_t panel, int64_t /*seat*/) { rescale_panel(op, panel); });
      return;
    }
    double measure = 0;
    if (op.mode == MUON_PRECONDITION_SCHATTEN) {
      measure = std::sqrt(dot(gram, gram));
    } else if (const double weight = trace(square(op.b)); weight > 0) {
      measure = dot(gram, square(op.b)) / weight;
    }
    scale(target, target, rescale_factor(op, measure, norm_));
  }

  // The program's rows are the register's columns, and a symmetric matrix's rows are its columns.
  void rescale_panel(const Instruction& op, int64_t panel) const {
    double factors[kSide] = {};
    const float* gram = square(op.a).tile(0, panel);
    for (int64_t row = 0; row < n_; ++row) {
      for (int64_t i = 0; i < kSide; ++i) factors[i] += std::fabs(gram[row * kSide + i]);
    }
    for (double& factor : factors) factor = rescale_factor(op, factor, norm_);
    float* values = wide(op.target).tile(0, panel);
    for (int64_t row = 0; row < run_.matrix.rows; ++row) {
      for (int64_t i = 0; i < kSide; ++i) {
        values[row * kSide + i] = static_cast<float>(values[row * kSide + i] * factors[i]);
      }
    }
    kernels_.scale(values, values, long_tiles_ * kTileSize, 1, run_.precision);
  }

  const Kernels& kernels_;
  Parallel& parallel_;
  const ProgramRun& run_;
  int64_t n_;
  int64_t long_tiles_;
  int64_t short_tiles_;
  double* sums_;
  double norm_ = 1;
};

// Whether the program's only effect is to replace U by a multiple of it from the left.
bool keeps_zero(std::span<const Instruction> program) {
  return std::ranges::none_of(program, [](const Instruction& op) {
    return op.opcode == Opcode::kSumSquares || op.opcode == Opcode::kExport;
  });
}

}  // namespace

void run_program(const Kernels& kernels, Parallel& parallel, std::span<const Instruction> program,
                 const ProgramRun& run) {
  Machine machine(kernels, parallel, run);
  for (const Instruction& op : program) {
    machine.execute(op);
    // A skipped parameter's matrix is zero, and should cost next to nothing.
    if (op.opcode == Opcode::kLoad && machine.norm() == 0 && keeps_zero(program)) return;
  }
}

}  // namespace muon::cpu
