// The accuracy contract, through muon_orthogonalize().
#include <cstdio>

#include "tests/conformance/suite.hpp"

namespace muon::test {
namespace {

// A device with one rank, on which to orthogonalise.
class Orthogonalizer {
 public:
  explicit Orthogonalizer(muon_mesh* mesh) : mesh_(mesh) {}

  Values operator()(const Matrix& matrix, const muon_group_desc& group,
                    muon_dtype precision) const {
    const Shard shard = whole({matrix.rows, matrix.columns});
    LocalTensor input(target().backend, shard, MUON_DTYPE_F32);
    LocalTensor output(target().backend, shard, MUON_DTYPE_F32);
    input.write(matrix.values);
    (*this)(input, output, &group, precision);
    EXPECT_TRUE(input.is_unchanged());
    return output.read();
  }

  void operator()(const LocalTensor& input, const LocalTensor& output, const muon_group_desc* group,
                  muon_dtype precision) const {
    const muon_tensor from = input.describe(0, MUON_ROLE_WEIGHT);
    const muon_tensor to = output.describe(0, MUON_ROLE_WEIGHT);
    auto desc = initial(muon_orthogonalize_desc_init);
    desc.input = &from;
    desc.output = &to;
    desc.group = group;
    desc.precision = precision;
    desc.stream = target().backend.stream();
    check(muon_orthogonalize(mesh_, &desc));
  }

 private:
  muon_mesh* mesh_;
};

void on_one_rank(const std::function<void(const Orthogonalizer&)>& body) {
  for_each_rank({}, target().backend, [&](Rank& rank) { body(Orthogonalizer(rank.mesh)); });
}

muon_group_desc group_with(int32_t table, int steps = 5, double safety_factor = 0) {
  muon_group_desc group = default_group();
  group.table = table;
  group.ns_steps = steps;
  group.safety_factor = safety_factor;
  return group;
}

struct Errors {
  double fp32 = 0;
  double bf16 = 0;
  double fp16 = 0;
  double standard_bf16 = 0;
};

Errors errors_of(const Orthogonalizer& orthogonalize, const Matrix& matrix,
                 const muon_group_desc& group) {
  const Values exact = newton_schulz(matrix, group).values;
  const auto error = [&](muon_dtype precision) {
    return relative_error(orthogonalize(matrix, group, precision), exact);
  };
  return {error(MUON_DTYPE_F32), error(MUON_DTYPE_BF16), error(MUON_DTYPE_F16),
          relative_error(newton_schulz(matrix, group, Arithmetic::kBf16).values, exact)};
}

// In bf16 the library may run the standard form itself. Its error is then the peer's with other
// roundings, so it scatters on both sides of it.
constexpr double kBf16Scatter = 1.25;

void expect_contract(int64_t rows, int64_t columns, std::initializer_list<int32_t> tables) {
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    for (const int32_t table : tables) {
      for (const Spectrum spectrum : kSpectra) {
        const Errors errors =
            errors_of(orthogonalize, matrix_with(spectrum, rows, columns), group_with(table));
        char line[160];
        std::snprintf(line, sizeof line,
                      "%dx%d table %d %-9s fp32 %.1e fp16 %.1e bf16 %.1e standard bf16 %.1e",
                      static_cast<int>(rows), static_cast<int>(columns), table, name_of(spectrum),
                      errors.fp32, errors.fp16, errors.bf16, errors.standard_bf16);
        if (rows == 192) std::puts(line);
        EXPECT_LE(errors.fp32, 1e-3) << line;
        EXPECT_LE(errors.fp16, errors.standard_bf16) << line;
        EXPECT_LE(errors.bf16, kBf16Scatter * errors.standard_bf16) << line;
      }
    }
  });
}

TEST(Accuracy, TheContractHoldsAt192By768) {
  if (!target().full_size) GTEST_SKIP() << "too large for this back end";
  expect_contract(192, 768, {MUON_TABLE_JORDAN, MUON_TABLE_POLAR_EXPRESS});
}

TEST(Accuracy, TheContractHoldsForWideTallSquareAndOddShapes) {
  for (const Shape& shape : {Shape{40, 200}, {131, 37}, {64, 64}, {49, 67}}) {
    expect_contract(shape[0], shape[1],
                    {MUON_TABLE_JORDAN, MUON_TABLE_QUINTIC, MUON_TABLE_POLAR_EXPRESS});
  }
}

// A step also rounds Newton-Schulz's input and result to the type on the wire.
TEST(Accuracy, TheContractHoldsThroughAShardedStep) {
  for (const int32_t table : {MUON_TABLE_JORDAN, MUON_TABLE_QUINTIC, MUON_TABLE_POLAR_EXPRESS}) {
    for (const Spectrum spectrum : kSpectra) {
      const Matrix matrix = matrix_with(spectrum, 48, 192);
      Scenario scenario{.axes = small_mesh(),
                        .params = {{"w", {48, 192}, {shard(0)}}},
                        .groups = {group_with(table)},
                        .steps = 1,
                        .weight_deviation = 0,
                        .edit_grad = [&](int, int, Values& grad) { grad = matrix.values; }};
      const Results exact = run_reference(scenario);
      const double peer =
          error_of_change(scenario, 0, run_reference(scenario, Arithmetic::kBf16), exact);
      const double bounds[] = {1e-3, kBf16Scatter * peer, peer};
      for (int i = 0; i < 3; ++i) {
        scenario.precision = kPrecisions[i];
        EXPECT_LE(error_of_change(scenario, 0, run_on_target(scenario), exact), bounds[i])
            << name_of(spectrum) << ", table " << table << ", precision " << kPrecisions[i];
      }
    }
  }
}

TEST(Accuracy, Fp32HoldsForShortenedAndSoftenedTables) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    for (const Spectrum spectrum : kSpectra) {
      const Matrix matrix = matrix_with(spectrum, 24, 120);
      for (const int32_t table : {MUON_TABLE_QUINTIC, MUON_TABLE_POLAR_EXPRESS}) {
        for (const muon_group_desc& group :
             {group_with(table, 3), group_with(table, 4), group_with(table, 5, 1.01),
              group_with(table, 5, 1.05)}) {
          EXPECT_LE(relative_error(orthogonalize(matrix, group, MUON_DTYPE_F32),
                                   newton_schulz(matrix, group).values),
                    1e-3)
              << name_of(spectrum) << ", table " << table << ", " << group.ns_steps << " steps";
        }
      }
    }
  });
}

TEST(Accuracy, Fp32HoldsDownToOneByOne) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    for (const int64_t rows : {1, 2, 3, 7, 17}) {
      for (const int64_t columns : {1, 2, 5, 16, 33}) {
        for (const Spectrum spectrum : kSpectra) {
          const Matrix matrix = matrix_with(spectrum, rows, columns);
          const muon_group_desc group = default_group();
          EXPECT_LE(relative_error(orthogonalize(matrix, group, MUON_DTYPE_F32),
                                   newton_schulz(matrix, group).values),
                    1e-3)
              << rows << "x" << columns << " " << name_of(spectrum);
        }
      }
    }
  });
}

// Finite is not enough: no table takes a singular value past 2, however much noise it amplifies.
TEST(Accuracy, EveryTableStaysBoundedForTenStepsOnEverySpectrum) {
  constexpr int kRows = 24;
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    for (const Spectrum spectrum : kSpectra) {
      const Matrix matrix = matrix_with(spectrum, kRows, 120);
      for (int32_t table = MUON_TABLE_JORDAN; table <= MUON_TABLE_DEEPSEEK_V4; ++table) {
        for (int steps = 1; steps <= 10; ++steps) {
          for (const muon_dtype precision : kPrecisions) {
            EXPECT_LE(norm(orthogonalize(matrix, group_with(table, steps), precision)),
                      2 * std::sqrt(kRows))
                << name_of(spectrum) << ", table " << table << ", " << steps << " steps, precision "
                << precision;
          }
        }
      }
    }
  });
}

TEST(Accuracy, LongTablesFollowTheReferenceOnFullRankMatrices) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    for (const Spectrum spectrum : {Spectrum::kGaussian, Spectrum::kInverse}) {
      const Matrix matrix = matrix_with(spectrum, 24, 120);
      for (int32_t table = MUON_TABLE_JORDAN; table <= MUON_TABLE_DEEPSEEK_V4; ++table) {
        const muon_group_desc group = group_with(table, 12, table == MUON_TABLE_QUINTIC ? 1.05 : 0);
        EXPECT_LE(errors_of(orthogonalize, matrix, group).fp32, 1e-3)
            << name_of(spectrum) << ", table " << table;
      }
    }
  });
}

TEST(Accuracy, WithoutEpsTheResultIgnoresTheInputsScaleOverTheFp32Range) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    const Matrix matrix = matrix_with(Spectrum::kGaussian, 64, 32);
    const Values exact = newton_schulz(matrix, default_group()).values;
    for (const double size : {1e37, 1e20, 1.0, 1e-10, 1e-20, 1e-33}) {
      Matrix scaled = matrix;
      for (double& value : scaled.values) value *= size / norm(matrix.values);
      for (const muon_dtype precision : kPrecisions) {
        EXPECT_LE(relative_error(orthogonalize(scaled, default_group(), precision), exact),
                  precision == MUON_DTYPE_F32 ? 1e-4 : 0.03)
            << "norm " << size << ", precision " << precision;
      }
    }
  });
}

TEST(Accuracy, ZeroGivesZeroUnderEveryPreconditioning) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    muon_group_desc group = default_group();
    for (; group.preconditioning <= MUON_PRECONDITION_SCHATTEN; ++group.preconditioning) {
      for (const muon_dtype precision : kPrecisions) {
        EXPECT_EQ(norm(orthogonalize({4, 20, Values(80)}, group, precision)), 0)
            << "preconditioning " << group.preconditioning << ", precision " << precision;
      }
    }
  });
}

TEST(Accuracy, EveryPreconditioningFollowsTheReferenceOnEverySpectrum) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    muon_group_desc group = default_group();
    for (; group.preconditioning <= MUON_PRECONDITION_SCHATTEN; ++group.preconditioning) {
      for (const Spectrum spectrum : kSpectra) {
        const Errors errors = errors_of(orthogonalize, matrix_with(spectrum, 100, 32), group);
        SCOPED_TRACE(std::to_string(group.preconditioning) + " on " + name_of(spectrum));
        EXPECT_LE(errors.fp32, 1e-3);
        EXPECT_LE(errors.fp16, errors.standard_bf16);
      }
    }
  });
}

TEST(Orthogonalize, TakesBatchesInAnyTypeAndStridesAndInPlace) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    const Shard shard = whole({2, 3, 9, 5});
    for (uint64_t seed = 0; seed < 12; ++seed) {
      const muon_dtype dtype = kPrecisions[seed % 3];
      const Values values = round_to(dtype, Random{seed}.gaussians(product(shard.shape)));
      Values expected;
      for (auto first = values.begin(); first != values.end(); first += 45) {
        const Values one = newton_schulz({9, 5, {first, first + 45}}, default_group()).values;
        expected.insert(expected.end(), one.begin(), one.end());
      }
      LocalTensor input(target().backend, shard, dtype, {}, seed);
      LocalTensor output(target().backend, shard, MUON_DTYPE_F32, {}, seed + 100);
      input.write(values);
      orthogonalize(input, output, nullptr, MUON_DTYPE_F32);
      EXPECT_LE(relative_error(output.read(), expected), 1e-4) << seed;
      orthogonalize(input, input, nullptr, MUON_DTYPE_F32);
      EXPECT_LE(relative_error(input.read(), expected), size_of(dtype) == 4 ? 1e-4 : 4e-3) << seed;
    }
  });
}

}  // namespace
}  // namespace muon::test
