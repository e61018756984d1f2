#include "calibrate/calibrate.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "calibrate/budget.h"
#include "calibrate/memory_sink.h"
#include "calibrate/token_sample.h"
#include "quant/error_sums.h"
#include "support/errors.h"
#include "support/families.h"
#include "synth/synth.h"
#include "thread_ranks.h"

namespace bitsmith::testing {
namespace {

using ::testing::HasSubstr;

// Few distinct tokens, so that even random weights give inputs with structure to learn.
std::vector<Sequence> random_text(int sequences, int length, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Sequence> text(sequences);
  for (Sequence& sequence : text) {
    for (int i = 0; i < length; ++i) sequence.push_back(static_cast<Token>(random() % 24));
  }
  return text;
}

CalibrationSettings uniform(int bits, Method method = Method::kCalibrated) {
  return {[=](const TensorInfo& tensor) {
    if (tensor.tensor_class == TensorClass::kUnquantized) return TensorTarget{};
    return TensorTarget{AffineSpec{bits, tensor.role == "self_attn.k_proj" ? 32 : 64}, method};
  }};
}

CalibrationReport calibrate_one(const ModelFiles& source, std::span<const Sequence> text, const CalibrationJob& job,
                                Backend& backend) {
  return calibrate(source, text, {&job, 1}, backend).front();
}

LayerResult fit_layer(const Weights& layer, const LayerJob& job, Backend& backend) {
  return std::move(calibrate_layer(layer, {&job, 1}, backend).front());
}

class Calibrate : public ::testing::Test {
 protected:
  const ModelFiles& make(const std::string& family, SynthFormat format = SynthFormat::kBf16,
                         const Json& changes = Json::object()) {
    Json config = read_json(test_data("configs/" + family + ".json"));
    config.merge_patch(changes);
    write_json(folder_ / "config.json", config);
    const fs::path model = folder_ / family;
    synthesize_from_file(folder_ / "config.json", model, {.format = format, .layers = 2}, pool_);
    source_ = std::make_unique<ModelFiles>(model);
    return *source_;
  }

  MemorySink run(const CalibrationSettings& settings, std::span<const Sequence> text, int threads = 1) {
    ThreadPool pool(threads);
    MemorySink sink;
    report_ = calibrate_one(*source_, text, {settings, sink}, *make_backend("cpu", pool));
    return sink;
  }

  RowBuffer logits(const MemorySink& model) {
    const Weights outer = model.weights(*source_, kOutsideLayers);
    LayerSweep sweep(*backend_, outer, random_text(32, 32, 99));
    for (int layer = 0; layer < source_->config().layer_count(); ++layer)
      sweep.run_layer(model.weights(*source_, layer));
    sweep.run_head_input(outer);
    RowBuffer spare, result(sweep.rows(), source_->config().vocab);
    backend_->matmul(outer.matrix(kHeadSlot),
                     sweep.hidden().read(0, sweep.rows(), spare).slice_cols(0, source_->config().hidden), result);
    return result;
  }

  double held_out_error(const MemorySink& model) {
    const RowBuffer exact = logits({}), rounded = logits(model);
    ErrorSums sums;
    for (int64_t i = 0; i < exact.rows() * exact.cols(); ++i) {
      sums += {std::pow(exact[0][i] - rounded[0][i], 2), std::pow(exact[0][i], 2)};
    }
    return sums.relative_rms();
  }

  TempFolder folder_;
  ThreadPool pool_{1};
  std::unique_ptr<Backend> backend_ = make_backend("cpu", pool_);
  std::unique_ptr<ModelFiles> source_;
  std::vector<Sequence> text_ = random_text(12, 32, 1);
  CalibrationReport report_;
};

class CalibrateFamily : public Calibrate, public ::testing::WithParamInterface<std::string> {};
INSTANTIATE_TEST_SUITE_P(Each, CalibrateFamily, ::testing::ValuesIn(all_families()));

TEST_P(CalibrateFamily, WritesEachTensorOnceAndBeatsTheSearchOnOtherText) {
  // An n-gram table gets few distinct rows too. Otherwise it adds white noise, from which there is nothing to learn.
  const Json few_ngrams = {{"text_config", {{"ngram_vocab_size_base", 8}}}};
  const ModelFiles& source =
      make(GetParam(), SynthFormat::kBf16, GetParam() == "qwen4_exp" ? few_ngrams : Json::object());
  const MemorySink model = run(uniform(4), random_text(32, 32, 1));
  EXPECT_EQ(model.writes.size(), source.tensors().size());
  for (const auto& [key, count] : model.writes) EXPECT_EQ(count, 1);
  EXPECT_LT(held_out_error(model), 0.85 * held_out_error(run(uniform(4, Method::kSearch), text_)));
}

std::vector<float> values_of(ConstRows rows) { return {rows.data, rows.data + rows.rows * rows.cols}; }

TEST_P(CalibrateFamily, ThreeRanksAllGetTheBytesOfOne) {
  make(GetParam());
  // A chunk takes 64 sequences at most, so these make two.
  const std::vector<Sequence> text = random_text(70, 3, 1);
  const MemorySink alone = run(uniform(4), text);
  ThreadRanks(3).run([&](Team& team) {
    ThreadPool pool(1);
    const auto backend = make_backend("cpu", pool);
    backend->join(team);
    MemorySink sink;
    EXPECT_EQ(to_json(calibrate_one(*source_, text, {uniform(4), sink}, *backend)), to_json(report_));
    EXPECT_TRUE(sink.same_as(alone));
  });
}

TEST_P(CalibrateFamily, WithNothingRoundedBothStreamsEqualTheForwardPass) {
  const Model model(make(GetParam()).folder());
  const Sequence tokens = random_text(1, 48, 3).front();
  const Slice slice{nullptr, 0, std::ssize(tokens)};
  Workspace scratch;
  RowBuffer expected(slice.length, model.config().residual_width()), spare;
  forward(model, tokens, expected, {*backend_, scratch, {&slice, 1}});

  const LayerSweep start(*backend_, model.outer, {&tokens, 1});
  Streams streams{start, start};
  for (const Weights& layer : model.layers) {
    fit_layer(layer, {{std::vector<TensorTarget>(layer.layer().tensors.size())}, streams}, *backend_);
  }
  for (const LayerSweep* stream : {&streams.teacher, &streams.student}) {
    EXPECT_EQ(values_of(stream->hidden().read(0, slice.length, spare)), values_of(expected));
  }
}

// Every earlier matrix is left exact, so a fit that aims anywhere but at the source has the wrong target.
TEST_P(CalibrateFamily, EachTensorRoundedAloneAtEightBitsStaysNearTheSource) {
  const Model model(make(GetParam()).folder());
  LayerSweep before(*backend_, model.outer, text_);
  for (const Weights& layer : model.layers) {
    for (const TensorInfo& tensor : layer.layer().tensors) {
      if (!tensor.writes || !tensor.is_matrix()) continue;
      LayerSettings settings{std::vector<TensorTarget>(layer.layer().tensors.size())};
      settings.targets[tensor.slot].spec = {8, 32};
      Streams streams{before, before};
      const LayerResult result = fit_layer(layer, {settings, streams}, *backend_);
      EXPECT_LT(result.tensors[tensor.slot].at(0).sums.relative_rms(), 0.015) << tensor.name;
    }
    before.run_layer(layer);
  }
}

TEST_F(Calibrate, ATiedHeadIsAlsoFittedToTheFirstLayersInputProjections) {
  const Model model(make("llama", SynthFormat::kBf16, {{"tie_word_embeddings", true}}).folder());
  // Input projections that see only a few directions, so there is much to gain.
  Weights first_layer = model.layers[0];
  const MatrixView few =
      first_layer.matrix(first_layer.layer().branches[0].block->input_projections()[0]).slice_rows(0, 4);
  for (const Branch& branch : first_layer.layer().branches) {
    for (const Slot slot : branch.block->input_projections()) first_layer.replace(slot, {few});
    first_layer.replace_values(branch.inlet.gain(), std::vector<float>(few.cols, 1));
  }
  const auto read = [&](const MatrixView& embedding) {
    RowBuffer rows(embedding.rows, embedding.cols), outputs(embedding.rows, few.rows);
    backend_->decode(embedding, 0, rows);
    backend_->matmul(few, rows, outputs);
    return outputs;
  };
  const auto error_with = [&](const Weights* next_layer) {
    const LayerSweep start(*backend_, model.outer, text_);
    Streams streams{start, start};
    LayerSettings settings{std::vector<TensorTarget>(model.outer.layer().tensors.size())};
    settings.targets[kEmbeddingSlot].spec = {4, 64};
    const LayerResult result = calibrate_head(model.outer, settings, streams, *backend_, next_layer);
    return compare_rows(read(model.outer.matrix(kEmbeddingSlot)), read(result.tensors[kEmbeddingSlot][0].matrix.view()))
        .error;
  };
  EXPECT_LT(error_with(&first_layer), 0.6 * error_with(nullptr));
}

TEST_F(Calibrate, EightBitsStayNearTheSource) {
  make("llama");
  const MemorySink model = run(uniform(8), text_);
  EXPECT_LT(held_out_error(model), held_out_error(run(uniform(8, Method::kRtn), text_)));
  EXPECT_LT(model.quantized.at({0, "mlp.up_proj"})[0].sums.relative_rms(), 0.02);
}

TEST_F(Calibrate, TheTeacherIsRoundedOnlyBesideFewBitsWhateverIsBuiltWithIt) {
  make("qwen3");
  EXPECT_EQ(budget_calibration(*source_, uniform(4), 384, 1).teacher.activations, Activations::kInt8);
  EXPECT_EQ(budget_calibration(*source_, uniform(5), 384, 1).teacher.activations, Activations::kBf16);
  MemorySink sinks[3];
  const CalibrationJob jobs[] = {{uniform(6), sinks[0]}, {uniform(4), sinks[1]}, {uniform(3), sinks[2]}};
  calibrate(*source_, text_, jobs, *backend_);
  for (int i = 0; const int bits : {6, 4, 3}) EXPECT_TRUE(sinks[i++].same_as(run(uniform(bits), text_))) << bits;
}

TEST(TokenSample, ThinningKeepsTheHeavyTokensAndTheSumOfWeights) {
  std::vector<float> weights(1000, 1);
  for (size_t i = 0; i < weights.size(); i += 100) weights[i] = 50;
  const TokenSample kept = thinned(every_token(weights), 109);
  EXPECT_EQ(kept.size(), 109);
  EXPECT_EQ(std::ranges::count(kept.weights, 50), 10);
  EXPECT_EQ(std::ranges::count(kept.weights, 10), 99);
  EXPECT_GT(kept.rows.back(), 980);
}

TEST_F(Calibrate, ThreadsAndMemoryDoNotChangeTheBytes) {
  make("qwen3_5_moe", SynthFormat::kFp8);
  CalibrationSettings tight = uniform(3);
  tight.saved = StepFolder(folder_ / "work", "key", pool_);
  fs::create_directory(tight.saved.path());
  tight.max_memory = budget_calibration(*source_, tight, token_count(text_), 3).footprint.memory;
  while (budget_calibration(*source_, tight, token_count(text_), 3).student.max_memory > 0) tight.max_memory -= 50'000;
  EXPECT_FALSE(budget_calibration(*source_, tight, token_count(text_), 3).experts_in_parallel);
  const MemorySink alone = run(uniform(3), text_);
  EXPECT_TRUE(run(uniform(3), text_, 3).same_as(alone));
  EXPECT_TRUE(run(tight, text_, 3).same_as(alone));
}

TEST_F(Calibrate, RoutedExpertsAloneReadPastTheTeachersTokens) {
  const ModelFiles& source = make("qwen3_moe", SynthFormat::kBf16, {{"hidden_size", 64}, {"num_local_experts", 32}});
  std::vector<Sequence> text = random_text(100, 40, 1);
  ASSERT_EQ(teacher_tokens(source.config(), token_count(text)), 2048);
  const MemorySink model = run(uniform(4), text);
  EXPECT_LT(held_out_error(model), 0.9 * held_out_error(run(uniform(4, Method::kSearch), text_)));
  EXPECT_TRUE(run(uniform(4), text, 3).same_as(model));

  std::ranges::copy(random_text(40, 40, 2), text.begin() + 60);
  const MemorySink other = run(uniform(4), text);
  const auto same = [&](const char* role) {
    const auto codes = [](const Quantized& quantized) { return quantized.matrix.codes; };
    return std::ranges::equal(model.quantized.at({0, role}), other.quantized.at({0, role}), {}, codes, codes);
  };
  EXPECT_TRUE(same("self_attn.q_proj"));
  EXPECT_TRUE(same("self_attn.o_proj"));
  EXPECT_FALSE(same("mlp.switch_mlp.up_proj"));
}

class CalibrateStopped : public Calibrate {
 protected:
  void SetUp() override {
    make("qwen3_moe");
    settings_.saved = StepFolder(folder_ / "work", "key", pool_);
    sink_.stop_at_commit = 2;
    ASSERT_EQ(error_of([&] { calibrate_one(*source_, text_, {settings_, sink_}, *backend_); }), "stopped");
  }
  // Returns how often the first layer has been written.
  int resume_and_compare() {
    const CalibrationReport resumed = calibrate_one(*source_, text_, {settings_, sink_}, *backend_);
    EXPECT_TRUE(sink_.same_as(run(uniform(4), text_)));
    EXPECT_EQ(resumed.coverage.size(), report_.coverage.size());
    return sink_.writes.at({0, "self_attn.q_proj"});
  }

  CalibrationSettings settings_ = uniform(4);
  MemorySink sink_;
};

TEST_F(CalibrateStopped, ResumesAfterItsLastLayerWithTheSameBytes) { EXPECT_EQ(resume_and_compare(), 1); }

TEST_F(CalibrateStopped, JoinsAnotherSizeThatIsBehindItAndBothGetTheirOwnBytes) {
  MemorySink other;
  const CalibrationJob jobs[] = {{uniform(3), other}, {settings_, sink_}};
  calibrate(*source_, text_, jobs, *backend_);
  EXPECT_EQ(sink_.writes.at({0, "self_attn.q_proj"}), 1);
  EXPECT_TRUE(sink_.same_as(run(uniform(4), text_)));
  EXPECT_TRUE(other.same_as(run(uniform(3), text_)));
}

TEST_F(CalibrateStopped, StartsAgainUnderAnotherKey) {
  settings_.saved = StepFolder(folder_ / "work", "other text", pool_);
  text_ = random_text(12, 32, 2);
  EXPECT_EQ(resume_and_compare(), 2);
}

TEST_F(CalibrateStopped, StartsAgainIfTheSavedRowsAreDamaged) {
  File(settings_.saved.path() / "calibration-rows-1.f32", File::Open::kUpdate).write_at(100, "junk", 4);
  EXPECT_EQ(resume_and_compare(), 2);
}

TEST_F(Calibrate, UnreachedExpertsGetTheSearchAndAreCounted) {
  const int experts = make("qwen3_5_moe").config().experts;
  const std::vector<Sequence> text{{5, 9}};
  const MemorySink searched = run(uniform(4, Method::kSearch), text), model = run(uniform(4), text);
  ASSERT_EQ(report_.coverage.size(), 2U);
  for (const ExpertCoverage& layer : report_.coverage) {
    EXPECT_GE(layer.unreached, experts / 2);
    EXPECT_EQ(layer.unreached + layer.rare, experts);
    int as_searched = 0;
    for (int expert = 0; expert < experts; ++expert) {
      const MemorySink::Key key{layer.layer, "mlp.switch_mlp.up_proj"};
      as_searched += model.quantized.at(key)[expert].matrix.codes == searched.quantized.at(key)[expert].matrix.codes;
    }
    EXPECT_EQ(as_searched, layer.unreached);
  }
  EXPECT_LT(held_out_error(model), 1.25 * held_out_error(searched));
}

TEST_F(Calibrate, ANanWeightIsNamed) {
  const ModelFiles& source = make("qwen3_moe");
  const TensorInfo tensor = *std::ranges::find(source.tensors(), "mlp.switch_mlp.down_proj", &TensorInfo::role);
  const Bytes values = std::get<Dense>(source.matrices(tensor)[1].data).values;
  const fs::path path = source.folder() / "model.safetensors";
  const size_t offset = read_file(path, 100'000'000).find(std::string(values.begin(), values.begin() + 64));
  File(path, File::Open::kUpdate).write_at(static_cast<int64_t>(offset), "\xC0\x7F", 2);
  EXPECT_THAT(error_of([&] { run(uniform(4), text_); }), HasSubstr(tensor.name));
}

TEST_F(Calibrate, FilesShareTheTokensAndChatMarkersStayWhole) {
  const ModelFiles& source = make("llama");
  write_file(folder_ / "long.txt", std::string(3000, '1') + std::string(3000, '2'));
  write_file(folder_ / "chats.jsonl",
             R"({"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]})");
  const auto text =
      read_calibration_text(source, std::vector<std::string>{folder_ / "long.txt", folder_ / "chats.jsonl"}, 600);
  EXPECT_EQ(token_count(text), 600);
  const auto count = [&](Token token) {
    int64_t total = 0;
    for (const Sequence& sequence : text) total += std::ranges::count(sequence, token);
    return total;
  };
  EXPECT_EQ(count(257), 2);
  EXPECT_GT(count('1'), 100);
  EXPECT_GT(count('2'), 100);

  write_file(folder_ / "empty.txt", "");
  EXPECT_THAT(error_of([&] { read_calibration_text(source, std::vector<std::string>{folder_ / "empty.txt"}, 600); }),
              HasSubstr("empty.txt"));
}

TEST(CalibrationText, TheFlagshipGetsFourTokensForEachExpertInput) {
  ModelConfig config;
  config.hidden = 2048;
  config.experts = 256;
  config.top_k = 8;
  EXPECT_EQ(default_calibration_tokens(config), 262'144);
  EXPECT_EQ(teacher_tokens(config, 262'144), 65'536);
  EXPECT_EQ(teacher_tokens(config, 10'000), 10'000);
  config.experts = 0;
  EXPECT_EQ(teacher_tokens(config, 262'144), 262'144);
}

}  // namespace
}  // namespace bitsmith::testing
