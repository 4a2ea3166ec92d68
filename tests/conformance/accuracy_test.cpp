// The accuracy contract, through muon_orthogonalize().
#include <cstdio>
#include <iomanip>
#include <map>

#include "tests/conformance/orthogonalizer.hpp"
#include "tests/support/generator.hpp"

namespace muon::test {
namespace {

struct Errors {
  double fp32 = 0;
  double bf16 = 0;
  double fp16 = 0;
  double standard_bf16 = 0;
};

// bf16 is tried only if asked for, and never with Polar Switch, which refuses it.
Errors errors_of(const Orthogonalizer& orthogonalize, const Matrix& matrix,
                 const muon_group_desc& group, bool with_bf16 = false) {
  const Values exact = newton_schulz(matrix, group).values;
  const auto error = [&](muon_dtype precision) {
    return relative_error(orthogonalize(matrix, group, precision), exact);
  };
  const muon_group_desc peer = bf16_peer_of(group);
  const bool same = peer.table == group.table;
  return {error(MUON_DTYPE_F32), with_bf16 && same ? error(MUON_DTYPE_BF16) : 0,
          error(MUON_DTYPE_F16),
          relative_error(newton_schulz(matrix, peer, Arithmetic::kBf16).values,
                         same ? exact : newton_schulz(matrix, peer).values)};
}

// In bf16 the library may run the standard form itself. Its error is then the peer's with other
// roundings, so it scatters on both sides of it.
constexpr double kBf16Scatter = 1.25;

void expect_contract(int64_t rows, int64_t columns, std::initializer_list<int32_t> tables) {
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    for (const Spectrum spectrum : kSpectra) {
      const Matrix matrix = matrix_with(spectrum, rows, columns);
      for (const int32_t table : tables) {
        const Errors errors = errors_of(orthogonalize, matrix, group_with(table), true);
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
  expect_contract(192, 768, {MUON_TABLE_JORDAN, MUON_TABLE_POLAR_EXPRESS, MUON_TABLE_POLAR_SWITCH});
}

TEST(Accuracy, TheContractHoldsForWideTallSquareAndOddShapes) {
  for (const Shape& shape : {Shape{40, 200}, {131, 37}, {64, 64}, {49, 67}}) {
    expect_contract(
        shape[0], shape[1],
        {MUON_TABLE_JORDAN, MUON_TABLE_QUINTIC, MUON_TABLE_POLAR_EXPRESS, MUON_TABLE_POLAR_SWITCH});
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
        EXPECT_LE(relative_error(orthogonalize(matrix, group, MUON_DTYPE_F32),
                                 newton_schulz(matrix, group).values),
                  1e-3)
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

// Gaussian, with one column of outliers.
Matrix with_outlier_column(int64_t rows, int64_t columns, double factor, uint64_t seed = 1) {
  Matrix matrix = matrix_with(Spectrum::kGaussian, rows, columns, seed);
  for (int64_t i = 0; i < rows; ++i) matrix.values[i * columns] *= factor;
  matrix.values = round_to(MUON_DTYPE_F32, matrix.values);
  return matrix;
}

Matrix repeated(const Values& row, int64_t rows) {
  Matrix matrix{rows, std::ssize(row), {}};
  for (int64_t i = 0; i < rows; ++i)
    matrix.values.insert(matrix.values.end(), row.begin(), row.end());
  return matrix;
}

// A matrix of rank one keeps its direction, and its one singular value goes where a scalar does.
Values result_of_rank_one(const Matrix& matrix, const muon_group_desc& group) {
  const double factor = newton_schulz({1, 1, {1}}, group).values[0] / norm(matrix.values);
  Values result = matrix.values;
  for (double *value = result.data(), *end = value + result.size(); value != end; ++value) {
    *value *= factor;
  }
  return result;
}

TEST(Accuracy, Fp32HoldsWithAnOutlierColumn) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    for (uint64_t seed = 1; seed <= 3; ++seed) {
      const Matrix matrix = with_outlier_column(16, 4096, 1e4, seed);
      const muon_group_desc group = group_with(MUON_TABLE_JORDAN);
      EXPECT_LE(relative_error(orthogonalize(matrix, group, MUON_DTYPE_F32),
                               newton_schulz(matrix, group).values),
                1e-3);
    }
  });
}

TEST(Accuracy, Fp32HoldsWithEqualRows) {
  const int64_t rows = target().full_size ? 768 : 200;
  const Matrix matrix = repeated(matrix_with(Spectrum::kGaussian, 1, 4 * rows).values, rows);
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    for (const int32_t table :
         {MUON_TABLE_JORDAN, MUON_TABLE_POLAR_EXPRESS, MUON_TABLE_POLAR_SWITCH}) {
      EXPECT_LE(relative_error(orthogonalize(matrix, group_with(table), MUON_DTYPE_F32),
                               result_of_rank_one(matrix, group_with(table))),
                1e-3)
          << "table " << table;
    }
  });
}

TEST(Accuracy, Fp32HoldsForALongMatrixOfNearlyRankOne) {
  Matrix matrix = matrix_with(Spectrum::kRank1, 8, target().full_size ? 500000 : 20000);
  const double deviation = 0.01 / std::sqrt(matrix.values.size());
  Random random{3};
  for (double& value : matrix.values) {
    value = round_to(MUON_DTYPE_F32, value + deviation * random.gaussian());
  }
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    EXPECT_LE(relative_error(orthogonalize(matrix, default_group(), MUON_DTYPE_F32),
                             newton_schulz(matrix, default_group()).values),
              1e-3);
  });
}

TEST(Accuracy, Fp32HoldsWhenEveryTermOfALongSumIsEqual) {
  const std::vector<Shape> shapes = target().full_size
                                        ? std::vector<Shape>{{8, 500000}, {2000000, 2}}
                                        : std::vector<Shape>{{3, 50001}};
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    for (const Shape& shape : shapes) {
      const Matrix ones{shape[0], shape[1], Values(product(shape), 1)};
      muon_group_desc group = group_with(MUON_TABLE_POLAR_EXPRESS);
      const Values exact = result_of_rank_one(ones, group);
      for (const int32_t form : {MUON_NS_FORM_AUTO, MUON_NS_FORM_STANDARD}) {
        group.ns_form = form;
        EXPECT_LE(relative_error(orthogonalize(ones, group, MUON_DTYPE_F32), exact), 1e-3)
            << shape[0] << " x " << shape[1] << ", form " << form;
      }
    }
  });
}

// Each rank's Gram matrix is the same, so the sum over the ranks is a long one of equal terms.
TEST(Accuracy, Fp32HoldsInDistributedGram) {
  REQUIRE_RANKS(2);
  for (const int32_t table :
       {MUON_TABLE_JORDAN, MUON_TABLE_POLAR_EXPRESS, MUON_TABLE_POLAR_SWITCH}) {
    const bool many =
        table == MUON_TABLE_POLAR_EXPRESS && target().backend.device() == MUON_DEVICE_CPU;
    const int ranks = many ? 200 : 2;
    Scenario scenario{
        .axes = {{"tp", ranks}},
        .params = {{"ones", {7, 3 * ranks}, {shard(1)}}, {"outliers", {16, 4096}, {shard(1)}}},
        .groups = {group_with(table)},
        .buckets = {{.patterns = {"*"}, .strategy = MUON_STRATEGY_DISTRIBUTED_GRAM}},
        .steps = 1,
        .weight_deviation = 0};
    if (many) scenario.params.pop_back();
    const Values grads[] = {Values(21 * ranks, 1), with_outlier_column(16, 4096, 1e4).values};
    scenario.edit_grad = [&](int, int param, Values& grad) { grad = grads[param]; };
    const Results exact = run_reference(scenario);
    const Results found = run_on_target(scenario);
    for (int param = 0; param < std::ssize(scenario.params); ++param) {
      EXPECT_LE(error_of_change(scenario, param, found, exact), param == 0 ? 1e-4 : 1e-3)
          << scenario.params[param].name << ", table " << table;
    }
  }
}

// On a CPU the first matrix needs no restart, and the second does.
TEST(Accuracy, EveryMeshAndThreadCountRestartsTheSameMatrices) {
  const Matrix grads[] = {matrix_with(Spectrum::kGaussian, 80, 400),
                          with_outlier_column(80, 400, 1e3)};
  Scenario scenario{.axes = small_mesh(),
                    .params = copies_of({"w", {80, 400}, {shard(1)}}, 2),
                    .steps = 1,
                    .num_threads = 3};
  scenario.edit_grad = [&](int, int param, Values& grad) { grad = grads[param].values; };
  EXPECT_TRUE(conforms(scenario));
}

// Long matrices are summed by parts, in batches of one part of many matrices or many parts of one.
TEST(Accuracy, EveryLongMatrixOfABatchGetsItsOwnParts) {
  for (const auto& [count, columns] : {std::pair{4, 3300}, {2, 6500}}) {
    EXPECT_TRUE(conforms({.params = copies_of({"w", {17, columns}}, count), .steps = 1}));
  }
}

// How much the steps multiply a small singular value.
double gain_of(const muon_group_desc& group) {
  if (group.table == MUON_TABLE_POLAR_SWITCH) return 1056;
  double gain = 1;
  for (int step = 0; step < group.ns_steps; ++step) gain *= coefficients_of(group, step)[0];
  return gain;
}

// The bounds of docs/accuracy.md, for any matrix.
double fp32_bound(const muon_group_desc& group) { return std::max(1e-3, 1e-6 * gain_of(group)); }

double fp16_bound(const muon_group_desc& group, const Errors& errors) {
  return std::max({errors.standard_bf16, 0.15, 5e-4 * gain_of(group)});
}

// The bf16 standard form is lucky on both: its rounding keeps them of rank one.
TEST(Accuracy, Fp16StaysWithinFivePercentWhereTheBf16StandardFormIsCloser) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    const int64_t rows = target().full_size ? 192 : 48;
    for (const Matrix& matrix :
         {repeated(Values(4 * rows, 1), rows), with_outlier_column(16, 4096, 1e4)}) {
      EXPECT_LE(errors_of(orthogonalize, matrix, default_group()).fp16, 0.05) << matrix.rows;
    }
  });
}

TEST(Accuracy, Fp16HoldsWhenEveryTermOfALongSumIsEqual) {
  const Matrix ones = repeated(Values(target().full_size ? 2000000 : 100000, 1), 2);
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    EXPECT_LE(relative_error(orthogonalize(ones, default_group(), MUON_DTYPE_F16),
                             result_of_rank_one(ones, default_group())),
              0.05);
  });
}

// The rows of the short side, as a share of the whole matrix.
double smallest_row_share(const Matrix& matrix) {
  const bool tall = matrix.rows > matrix.columns;
  Values squares(std::min(matrix.rows, matrix.columns));
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i) {
    squares[tall ? i % matrix.columns : i / matrix.columns] += matrix.values[i] * matrix.values[i];
  }
  std::erase(squares, 0.0);
  return std::sqrt(std::ranges::min(squares)) / norm(matrix.values);
}

muon_group_desc random_group(Random& random) {
  // Steep rows, and then one that does next to nothing.
  static constexpr double kRows[] = {3.4445, -4.775, 2.0315, 3.4445, -4.775, 2.0315, 3.4445, -4.775,
                                     2.0315, 3.4445, -4.775, 2.0315, 1.01,   -0.01,  0};
  muon_group_desc group = group_with(random.between(MUON_TABLE_JORDAN, MUON_TABLE_CUSTOM));
  if (group.table == MUON_TABLE_CUSTOM) {
    group.coefficients = kRows;
    group.num_coefficient_rows = 5;
  }
  if (random.chance(0.3)) group.ns_steps = random.between(1, 10);
  if (random.chance(0.15)) group.safety_factor = 1.05;
  if (random.chance(0.15)) group.ns_form = MUON_NS_FORM_STANDARD;
  if (random.chance(0.3)) group.preconditioning = random.between(1, MUON_PRECONDITION_SCHATTEN);
  if (random.chance(0.2)) group.norm = MUON_NORM_ADD;
  if (random.chance(0.2)) group.eps = 1e-7;
  if (random.chance(0.1)) group.adaptive = 1;
  return group;
}

// Three seeds in eight trade their table for one of the others, with the options that it is for.
muon_group_desc with_other_table(muon_group_desc group, uint64_t seed) {
  constexpr int32_t kOthers[] = {MUON_TABLE_POLAR_SWITCH, MUON_TABLE_POLAR_EXPRESS_5,
                                 MUON_TABLE_POLAR_SWITCH, MUON_TABLE_AOL,
                                 MUON_TABLE_POLAR_SWITCH, MUON_TABLE_CANS};
  if (seed % 8 < 5) return group;
  group.table = kOthers[(seed / 8 * 3 + seed % 8 - 5) % std::size(kOthers)];
  group.coefficients = nullptr;
  group.num_coefficient_rows = 0;
  if (group.table == MUON_TABLE_CANS) group.safety_factor = 1.05;
  if (group.table == MUON_TABLE_AOL) group.preconditioning = MUON_PRECONDITION_AOL;
  if (group.table == MUON_TABLE_POLAR_SWITCH) {
    group.preconditioning = MUON_PRECONDITION_FROBENIUS;
    group.ns_steps = 5;
  }
  return group;
}

// Holds hard matrices, under random options, to the bounds. Prints the closest that each came.
void search(uint64_t cases, int longest_short_side, int64_t most_elements, uint64_t first = 0) {
  std::map<std::string, std::pair<double, std::string>> worst;
  int losses = 0;
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    for (uint64_t seed = first; seed < first + cases; ++seed) {
      Random random{seed, static_cast<uint64_t>(longest_short_side)};
      const muon_group_desc group = with_other_table(random_group(random), seed);
      const auto [matrix, recipe] = hard_matrix(random, longest_short_side, most_elements);
      const Errors errors = errors_of(orthogonalize, matrix, group);
      const auto hold = [&](const std::string& kind, double error, double bound) {
        testing::Message story;
        story << std::setprecision(2) << error << " (bound " << bound << ") at seed " << seed
              << ": " << recipe << "; table " << group.table << ", " << group.ns_steps
              << " steps, preconditioning " << group.preconditioning;
        EXPECT_LE(error, bound) << kind << " " << story;
        worst[kind] = std::max(worst[kind], {error / bound, story.GetString()});
      };
      std::string length = group.ns_steps <= 5 ? ", up to five steps" : ", more steps";
      if (group.table == MUON_TABLE_POLAR_SWITCH) length = ", Polar Switch";
      const double share =
          group.preconditioning == MUON_PRECONDITION_AOL ? smallest_row_share(matrix) : 1;
      hold("fp32" + length, errors.fp32, std::max(fp32_bound(group), 3e-5 / share));
      if (errors.fp16 <= errors.standard_bf16) continue;
      ++losses;
      if (share > 1e-4) {
        hold("fp16 behind the bf16 standard form" + length, errors.fp16, fp16_bound(group, errors));
      }
    }
  });
  for (const auto& [kind, it] : worst) std::printf("%s: %s\n", kind.c_str(), it.second.c_str());
  std::printf("fp16 was behind in %d of %d cases\n", losses, static_cast<int>(cases));
}

TEST(Accuracy, TheBoundsHoldInAQuickSearch) {
  if (target().full_size) return search(series_length(240), 130, 50000);
  search(series_length(40), 40, 4000);
}

// Four Polar Express steps on a matrix of rank 2, which blocks of two and two steps get wrong.
TEST(Accuracy, TheBoundsHoldInTheLongSearchsHardestCase) { search(1, 130, 60000, 8137); }

TEST(Accuracy, DISABLED_TheBoundsHoldInALongSearch) { search(10000, 130, 60000); }

TEST(Accuracy, DISABLED_TheBoundsHoldInASearchOfLargeMatrices) { search(300, 600, 1000000); }

// This row diverges from a singular value of 0.93, and settles the smaller ones near 0.5.
TEST(Accuracy, AMatrixThatDivergesComesBackAllNanAndAnotherRight) {
  constexpr double kRow[] = {2, -5, 4.5};
  muon_group_desc group = group_with(MUON_TABLE_CUSTOM, 3);
  group.coefficients = kRow;
  group.num_coefficient_rows = 1;
  const Matrix even = matrix_with(Spectrum::kGaussian, 20, 50);
  Matrix dominated = even;
  for (int64_t j = 0; j < 50; ++j) dominated.values[j] *= 128;
  on_one_rank([&](const Orthogonalizer& orthogonalize) {
    for (const muon_dtype precision : kPrecisions) {
      SCOPED_TRACE("precision " + std::to_string(precision));
      EXPECT_TRUE(std::ranges::all_of(orthogonalize(dominated, group, precision),
                                      [](double value) { return std::isnan(value); }));
      EXPECT_LE(
          relative_error(orthogonalize(even, group, precision), newton_schulz(even, group).values),
          precision == MUON_DTYPE_F32 ? 1e-5 : 0.02);
    }
  });
}

// The CANS table has no margin: at 16 bits, rounding takes some singular values out of its range.
TEST(Accuracy, AMatrixThatRoundingMakesDivergeComesBackAllNan) {
  on_one_rank([](const Orthogonalizer& orthogonalize) {
    for (const muon_dtype precision : {MUON_DTYPE_F16, MUON_DTYPE_BF16}) {
      int diverged = 0;
      for (int64_t columns = 3; columns < 30; ++columns) {
        const Values result =
            orthogonalize(repeated(Values(columns, 1), 3), group_with(MUON_TABLE_CANS), precision);
        if (std::ranges::all_of(result, [](double value) { return std::isnan(value); })) {
          ++diverged;
        } else {
          EXPECT_LE(norm(result), 17 * std::sqrt(3))
              << columns << " columns, precision " << precision;
        }
      }
      EXPECT_GT(diverged, 0) << precision;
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
