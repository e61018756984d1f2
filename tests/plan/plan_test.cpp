#include "plan/plan.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/interrupt.h"
#include "corpus/calibration_text.h"
#include "eval/head_scores.h"
#include "eval/passages.h"
#include "plan/calibration_gains.h"
#include "plan/expected_kl.h"
#include "plan/likely_vocabulary.h"
#include "plan/plan_report.h"
#include "plan/probe_groups.h"
#include "plan/probe_scores.h"
#include "plan/sensitivity.h"
#include "plan/trial_quantizer.h"
#include "support/errors.h"
#include "support/files.h"
#include "synth/synth.h"

namespace bitsmith {
namespace {

using testing::error_of;
using ::testing::HasSubstr;

TEST(ProbeGroups, BandsFitTheLimitAndSetTheOuterLayersApart) {
  std::vector<TensorChoice> tensors{{{"embed_tokens"}}};
  for (int layer = 0; layer < 6; ++layer) tensors.push_back({{"self_attn.q_proj"}});
  EXPECT_THAT(assign_probes(tensors, 100), ::testing::ElementsAre(0, 1, 2, 3, 4, 5, 6));
  EXPECT_THAT(assign_probes(tensors, 5), ::testing::ElementsAre(0, 1, 2, 2, 3, 3, 4));
  EXPECT_THAT(assign_probes(tensors, 1), ::testing::ElementsAre(0, 1, 1, 1, 1, 1, 1));
}

TEST(ProbeGroups, TensorsOfOneFormatShareAProbeAndTheDefaultIsFiveBands) {
  std::vector<TensorChoice> tensors;
  for (int layer = 0; layer < 8; ++layer) {
    for (const Slot slot : {0, 1}) {
      TensorInfo& tensor = tensors.emplace_back(TensorChoice{{slot == 0 ? "mlp.gate_proj" : "mlp.up_proj"}}).tensor;
      tensor.layer = layer;
      tensor.slot = slot;
      tensor.same_format_as = slot == 0 ? kNoSlot : 0;
    }
  }
  EXPECT_THAT(assign_probes(tensors, {}), ::testing::ElementsAre(0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4));
}

TEST(Probes, AFewWildTokensDoNotDecideTheirKl) {
  std::vector<TokenScore> scores(100, {.kl = 0.01});
  for (int i = 0; i < 50; ++i) scores[i].kl = 0.03;
  scores[7].kl = scores[9].kl = 5;
  EXPECT_NEAR(winsorized_kl(scores), 0.02, 1e-12);
}

TEST(Probes, AreScoredOnTheLikeliestTokensOfALargeVocabulary) {
  constexpr int64_t kVocabulary = 20'000;
  ThreadPool pool(2);
  const auto backend = make_backend("cpu", pool);
  // The first row favours the last tokens, and the second the first ones.
  RowBuffer head(kVocabulary, 1), x(2, 1);
  for (int64_t token = 0; token < kVocabulary; ++token) head[token][0] = static_cast<float>(token) / 1000;
  x[0][0] = 1;
  x[1][0] = -1;
  RowStore rows(2, 1, 1024);
  rows.write(0, x);
  const RowBuffer likely = likely_head_rows({"model", dense_view(head), &rows}, *backend);
  ASSERT_EQ(likely.rows(), 8192);
  EXPECT_EQ(likely[4090][0], head[4090][0]);
  EXPECT_EQ(likely[4100][0], head[kVocabulary - 4092][0]);
}

TEST(CalibrationGains, OneOfFourNeighboursInAProbeIsMeasured) {
  const std::vector<TensorChoice> trials(7, {{"mlp.down_proj"}, AffineSpec{}});
  EXPECT_THAT(CalibrationGains(trials, std::vector{0, 1, 1, 1, 1, 1, 2}).stand_ins,
              ::testing::ElementsAre(0, 3, 3, 3, 3, 5, 6));
}

class PlanTest : public ::testing::Test {
 protected:
  const ModelFiles& make_source(const std::string& family) {
    synthesize_from_file(testing::test_data("configs/" + family + ".json"), folder_ / family, {.layers = 2}, pool_);
    std::mt19937 random(6);
    for (Sequence& sequence : text_) std::ranges::generate(sequence, [&] { return random() % 256; });
    return source_.emplace(folder_ / family);
  }
  TensorInfo tensor(int layer, std::string_view role) { return Layer(source_->config().layer(layer)).tensor(role); }
  Plan plan() {
    check_plan(source_.value(), settings_);
    if (!measured_)
      measured_ = measure_sensitivity(*source_, probe_trials(*source_, settings_), {text_, text_}, {}, *backend_);
    return solve_plan(*source_, settings_, *measured_);
  }

  std::vector<TensorChoice> trials_of(Method method) {
    Recipe recipe = load_recipe("mixed-4bit");
    recipe.force_method(method);
    std::vector<TensorChoice> trials = make_blueprint(recipe, source_.value()).tensors;
    std::erase_if(trials, [](const TensorChoice& choice) { return !choice.spec; });
    return trials;
  }

  // A whole pass with the trials swapped in, as probes compute it.
  double direct_kl(const ModelFiles& source, std::span<const TensorChoice> trials) {
    Passages passages;
    for (const Sequence& sequence : text_) passages.add(sequence, std::ssize(sequence) / 8);
    Model model(source.folder());
    std::vector<std::vector<Quantized>> kept;
    for (const TensorChoice& trial : trials) {
      kept.push_back(quantize_for_trial(source.matrices(trial.tensor), trial, *backend_));
      Weights& weights = trial.tensor.layer == kOutsideLayers ? model.outer : model.layers[trial.tensor.layer];
      weights.replace(trial.tensor.slot, {kept.back()[0].matrix.view()});
      if (trial.tensor.role == "embed_tokens" && source.config().tied_embeddings) {
        weights.replace(kHeadSlot, {kept.back()[0].matrix.view()});
      }
    }
    const SweepOptions options{.activations = Activations::kBf16};
    const SweepOptions exact{.activations = backend_->has_bf16_products() ? Activations::kInt16 : Activations::kBf16};
    LayerSweep sweep(*backend_, model.outer, passages.inputs(), options);
    for (const Weights& layer : model.layers) sweep.run_layer(layer);
    const RowStore rows[] = {passages.run(*backend_, source, exact, "teacher"),
                             passages.run(*backend_, source, options, "null"),
                             passages.scored_rows(sweep, model.outer, {})};
    const MatrixView head = Weights(source, kOutsideLayers).matrix(kHeadSlot);
    const HeadInput heads[] = {{"teacher", head, &rows[0], true, exact.activations},
                               {"null", head, &rows[1], true, options.activations},
                               {"trial", model.outer.matrix(kHeadSlot), &rows[2], false, options.activations}};
    const auto scores = score_heads(*backend_, heads, passages.targets());
    return winsorized_kl(scores[2]) - winsorized_kl(scores[1]);
  }

  testing::TempFolder folder_;
  ThreadPool pool_{2};
  std::unique_ptr<Backend> backend_ = make_backend("cpu", pool_);
  std::optional<ModelFiles> source_;
  std::vector<Sequence> text_ = std::vector<Sequence>(4, Sequence(16));
  PlanSettings settings_{.target = {.bits_per_weight = 5}, .method = Method::kRtn};
  std::optional<Measurements> measured_;
};

TEST_F(PlanTest, AProbeGivesTheKlOfAWholePassWithItsTensorsSwapped) {
  const ModelFiles& source = make_source("qwen3");
  std::vector<TensorChoice> trials = make_blueprint(load_recipe("mixed-4bit-clip"), source).tensors;
  std::erase_if(trials, [](const TensorChoice& choice) { return !choice.spec; });
  const Measurements each = measure_sensitivity(source, trials, {text_}, {100}, *backend_);
  for (size_t t = 0; t < trials.size(); ++t) {
    const size_t count = trials[t].tensor.role == "mlp.gate_proj" ? 2 : 1;
    EXPECT_NEAR(static_cast<double>(count) * each.tensors[t].kl, direct_kl(source, {&trials[t], count}), 1e-9)
        << trials[t].tensor.name;
    t += count - 1;
  }
  const Measurements banded = measure_sensitivity(source, trials, {text_}, {1}, *backend_);
  std::vector<TensorChoice> band;
  double shares = 0;
  for (size_t t = 0; t < trials.size(); ++t) {
    if (trials[t].tensor.role != "mlp.down_proj") continue;
    band.push_back(trials[t]);
    shares += banded.tensors[t].kl;
  }
  EXPECT_NEAR(shares, direct_kl(source, band), 1e-9);
}

// Two more bits leave a sixteenth of the squared error. A swapped expert would cost the same at any width.
TEST_F(PlanTest, ProbesOfAMixtureFollowTheSquaredError) {
  text_.assign(8, Sequence(64));
  const ModelFiles& source = make_source("granitemoe");
  const auto total_at = [&](int bits) {
    std::vector<TensorChoice> trials = make_blueprint({"", Method::kRtn, {{"attention", bits}}}, source).tensors;
    std::erase_if(trials, [](const TensorChoice& choice) { return !choice.spec; });
    double total = 0;
    for (const auto& tensor : measure_sensitivity(source, trials, {text_}, {100}, *backend_).tensors)
      total += tensor.kl;
    return total;
  };
  EXPECT_NEAR(total_at(4) / total_at(6), 17.6, 4);
}

// Text with few distinct tokens keeps the first layer's inputs in a small subspace, where GPTQ can cancel most errors.
TEST_F(PlanTest, CalibratedProbesAreScaledByWhatGptqGainsOnOtherTokens) {
  text_.assign(16, Sequence(64));
  const ModelFiles& source = make_source("granitemoe");
  for (Sequence& sequence : text_) std::ranges::for_each(sequence, [](Token& token) { token %= 4; });
  const auto measure = [&](Method method) {
    return measure_sensitivity(source, trials_of(method), {{text_[0], text_[1]}, text_}, {}, *backend_).tensors;
  };
  const auto plain = measure(Method::kSearch), calibrated = measure(Method::kCalibrated);
  for (size_t t = 0; t < plain.size(); ++t) {
    EXPECT_LE(calibrated[t].kl, plain[t].kl * (plain[t].name.ends_with("layers.0.self_attn.v_proj") ? 0.2 : 0.999))
        << plain[t].name;
  }
}

// Stops a run once it has saved a layer, as a kill would.
TEST_F(PlanTest, AnInterruptedMeasurementResumesToTheSameFigures) {
  const ModelFiles& source = make_source("qwen3_5_moe");
  const std::vector<TensorChoice> trials = trials_of(Method::kCalibrated);
  const fs::path cache = folder_ / "unfinished";
  const ProbeOptions options{.saved = StepFolder(cache, "key", pool_)};
  const auto measure = [&](const ProbeOptions& chosen, const ProbeText& text) {
    return dump_json(measurements_json(measure_sensitivity(source, trials, text, chosen, *backend_)));
  };
  const std::string whole = measure({}, {text_, text_});
  const auto interrupt = [&] {
    const InterruptScope scope([&] { return !StepFolder::read_record(cache).is_null(); });
    EXPECT_THAT(error_of([&] { measure(options, {text_, text_}); }), HasSubstr("interrupted"));
  };
  interrupt();
  // The saved rows replace those of the text, so a run that started again would give other figures.
  const std::vector<Sequence> zeros(text_.size(), Sequence(text_[0].size()));
  EXPECT_EQ(measure(options, {text_, zeros}), whole);
  options.saved.remove();

  interrupt();
  fs::remove(std::ranges::max(std::vector(fs::directory_iterator(cache), {}), {},
                              [](const auto& entry) { return entry.file_size(); }));
  EXPECT_EQ(measure(options, {text_, text_}), whole);
}

TEST_F(PlanTest, SmallDifferencesWithinARoleAreTakenForNoise) {
  const ModelFiles& source = make_source("llama");
  const std::string first = tensor(0, "mlp.down_proj").name, second = tensor(1, "mlp.down_proj").name;
  const auto ratio_for = [&](double kl) {
    const auto expected = expected_kl(source, {.tensors = {{first, kl}, {second, 1}}});
    return expected.at(first) / expected.at(second);
  };
  EXPECT_NEAR(ratio_for(2), 1, 1e-12);
  EXPECT_NEAR(ratio_for(9), 4, 1e-12);
  EXPECT_EQ(ratio_for(0), 0);
}

TEST_F(PlanTest, EarlyErrorsCostMoreInAMixture) {
  const ModelFiles& source = make_source("granitemoe");
  const std::string first = tensor(0, "self_attn.o_proj").name, last = tensor(1, "self_attn.o_proj").name;
  const auto expected = expected_kl(source, {.tensors = {{first, 1}, {last, 1}}});
  EXPECT_DOUBLE_EQ(expected.at(first), 1.5);
  EXPECT_DOUBLE_EQ(expected.at(last), 1.25);
}

TEST_F(PlanTest, SwappedExpertsCostAsTheErrorAndTheRestAsItsSquare) {
  const ModelFiles& source = make_source("granitemoe");
  const std::string name = tensor(0, "self_attn.o_proj").name;
  const auto expected = expected_kl(source, {.tensors = {{name, 1}}});
  const auto kl_at = [&](double error) { return predicted_kl(source, expected, {{name, error * error}}).at(name); };
  for (const double error : {0.0, 0.25, 1.0, 2.0}) EXPECT_DOUBLE_EQ(kl_at(error), error * error + 0.5 * error);
}

TEST_F(PlanTest, ADenseModelsPredictionFollowsTheSquaredError) {
  const ModelFiles& source = make_source("llama");
  const std::string name = tensor(0, "self_attn.o_proj").name;
  EXPECT_DOUBLE_EQ(predicted_kl(source, {{name, 3}}, {{name, 4}}).at(name), 12);
}

TEST_F(PlanTest, CalibrationLowersThePredictionOnlyWhereDriftIsCorrected) {
  settings_.target.bits_per_weight = 4.5;
  // Gemma has a norm between each block and the residual.
  for (const auto& [family, gain] : {std::pair{"llama", 0.88}, {"granitemoe", 0.88}, {"gemma3_text", 1}}) {
    const ModelFiles& source = make_source(family);
    const Measurements measurements = measure_sensitivity(source, trials_of(Method::kSearch), {text_}, {}, *backend_);
    settings_.method = Method::kSearch;
    const double plain = solve_plan(source, settings_, measurements).predicted_kl();
    settings_.method = Method::kCalibrated;
    EXPECT_NEAR(solve_plan(source, settings_, measurements).predicted_kl() / plain, gain, 1e-9) << family;
  }
}

TEST_F(PlanTest, MetalsRoundingInBfloat16CostsWideFormsMost) {
  const ModelFiles& source = make_source("llama");
  Measurements measurements;
  for (const TensorChoice& trial : trials_of(Method::kSearch)) {
    TensorSensitivity& measured = measurements.tensors.emplace_back(TensorSensitivity{trial.tensor.name, 1});
    for (const AffineSpec spec : specs_that_fit(trial.tensor.cols)) {
      measured.errors.push_back({spec, std::exp2(2 * (4 - spec.bits))});
    }
  }
  for (const auto& [bits, factor] : {std::pair{4, 1.00}, {5, 1.01}, {6, 1.05}, {8, 1.78}}) {
    const auto kl_in = [&, width = bits](DType type) {
      PlanSettings settings{.type = type, .overrides = {parse_override(fmt::format("*={}", width))}};
      settings.target.bytes = widest_blueprint(source, settings).bytes();
      return solve_plan(source, settings, measurements).predicted_kl();
    };
    EXPECT_NEAR(kl_in(DType::kBf16) / kl_in(DType::kF16), factor, 0.005) << bits;
  }
}

TEST_F(PlanTest, EverySizeFillsItsBudgetFromOneMeasurement) {
  const ModelFiles& source = make_source("qwen3_5_moe");
  double last_kl = HUGE_VAL;
  for (const double bits : {2.7, 3.3, 4.5, 6.0, 8.9}) {
    settings_.target.bits_per_weight = bits;
    const Plan result = plan();
    const Blueprint blueprint = make_blueprint(result.recipe, source);
    const double used = 8 * static_cast<double>(blueprint.bytes()) / static_cast<double>(blueprint.parameters());

    EXPECT_LE(used, bits);
    EXPECT_GE(used, 0.98 * bits);
    EXPECT_LT(result.predicted_kl(), last_kl);
    EXPECT_FALSE(blueprint.choice(tensor(0, "mlp.gate")).spec);
    for (const int layer : {0, 1}) {
      EXPECT_EQ(blueprint.choice(tensor(layer, "mlp.switch_mlp.gate_proj")).spec,
                blueprint.choice(tensor(layer, "mlp.switch_mlp.up_proj")).spec);
    }
    last_kl = result.predicted_kl();
  }
}

TEST_F(PlanTest, ADecodeLimitAndOverridesHold) {
  const ModelFiles& source = make_source("qwen3_5_moe");
  settings_.overrides = {parse_override("lm_head=8"), parse_override("layers.1.*.out_proj=16")};
  const Plan unlimited = plan();
  settings_.target.max_decode_bytes = unlimited.decode_bytes * 9 / 10;
  const Plan limited = plan();
  EXPECT_LE(limited.decode_bytes, settings_.target.max_decode_bytes);
  EXPECT_LE(limited.bytes, limited.budget);
  EXPECT_GE(limited.decode_bytes, unlimited.decode_bytes * 88 / 100);
  const Blueprint blueprint = make_blueprint(limited.recipe, source);
  EXPECT_EQ(blueprint.choice(tensor(kOutsideLayers, "lm_head")).spec, (AffineSpec{8, 64}));
  EXPECT_FALSE(blueprint.choice(tensor(1, "linear_attn.out_proj")).spec);
  EXPECT_THAT(plan_text(limited), HasSubstr("routed_experts down_proj"));
  EXPECT_THAT(plan_chart(limited), HasSubstr("layers.1.linear_attn.out_proj: KL"));
}

TEST_F(PlanTest, AnImpossibleTargetGivesTheRangeAndBothEndsWork) {
  make_source("llama");
  settings_.target = {.bytes = 1000};
  const std::string message = error_of([&] { plan(); });
  ASSERT_THAT(message, HasSubstr("choose from "));
  for (const std::string_view before : {"choose from ", " to "}) {
    settings_.target.bytes = std::stoll(message.substr(message.find(before) + before.size()));
    EXPECT_EQ(plan().bytes, settings_.target.bytes);
  }
  settings_.target = {.bits_per_weight = 12};
  EXPECT_THAT(error_of([&] { plan(); }), HasSubstr("--target-bpw 12 is out of reach"));
  settings_.target = {.bits_per_weight = 5, .max_decode_bytes = 10};
  EXPECT_THAT(error_of([&] { plan(); }), HasSubstr("--max-decode-size"));
}

TEST_F(PlanTest, TheCalibratedMethodMeasuresEveryTensor) {
  make_source("llama");
  settings_.method = Method::kCalibrated;
  const Plan result = plan();

  EXPECT_EQ(result.recipe.method, Method::kCalibrated);
  for (const PlannedTensor& tensor : result.tensors) EXPECT_GT(tensor.probe_kl, 0) << tensor.choice.tensor.name;
}

}  // namespace
}  // namespace bitsmith
