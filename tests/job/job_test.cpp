// Whole jobs, mostly so that the sanitizers see them. tests/oracle holds their results to other libraries.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "checkpoint/layouts.h"
#include "job/driver.h"
#include "support/errors.h"
#include "support/files.h"
#include "synth/synth.h"

namespace bitsmith::testing {
namespace {

using ::testing::HasSubstr;
using Keywords = std::vector<std::pair<std::string, Words>>;

class Jobs : public ::testing::Test {
 protected:
  void SetUp() override {
    synthesize_from_file(test_data("configs/qwen3.json"), path("src"), {.layers = 1}, pool_);
    fs::create_directory(path("lora"));
    write_file(path("lora/adapter_config.json"), R"({"peft_type": "LORA", "r": 2, "lora_alpha": 8})");
    const Json config = read_json(path("src/config.json"));
    const std::string module = "base_model.model.model.layers.0.mlp.up_proj.lora_";
    const std::vector<TensorLayout> layout = {{module + "A.weight", DType::kF32, {2, config["hidden_size"]}},
                                              {module + "B.weight", DType::kF32, {config["intermediate_size"], 2}}};
    const ShardWriter shards(path("lora"), layout, {.format = "pt"});
    for (const TensorLayout& factor : layout) {
      const std::vector<float> values(factor.elements(), 0.05F);
      ASSERT_TRUE(write_dense_rows(shards, factor.name, 0, {values.data(), 1, std::ssize(values)}, DType::kF32));
    }
    fs::rename(path("lora/model.safetensors"), path("lora/adapter_model.safetensors"));
  }

  std::string path(std::string_view name) { return folder_ / name; }

  Json run(Commands command, const Keywords& keywords) {
    Options options(command);
    options.source.set({path("src")});
    options.adapter.set({path("lora")});
    options.no_cache.set({"true"});
    for (const auto& [keyword, values] : keywords) options.set(keyword, values);
    return run_job(options, *make_backend("cpu", pool_))["json"];
  }

  TempFolder folder_;
  ThreadPool pool_{2};
};

TEST_F(Jobs, ALadderOnAnAdapterHasTheFiguresOfEval) {
  std::string digits;
  for (std::mt19937 random(1); digits.size() < 400;) digits += std::to_string(random());
  write_file(path("held.txt"), digits);
  const Keywords scoring = {{"text", {path("held.txt")}}, {"max_tokens", {"64"}}, {"context", {"32"}}};
  run(cmd::kQuantize, {{"output", {path("rival")}}, {"method", {"rtn"}}});
  Keywords build = {{"output", {path("out-{}")}},    {"target_bpw", {"4", "6"}}, {"compare", {path("rival")}},
                    {"calibration_tokens", {"128"}}, {"probes", {"1"}},          {"probe_tokens", {"16"}}};
  build.insert(build.end(), scoring.begin(), scoring.end());
  const Json builds = run(cmd::kBuild, build)["builds"];
  EXPECT_LT(builds[1]["kl"]["mean"], builds[0]["kl"]["mean"]);

  Keywords eval = scoring;
  eval.insert(eval.end(), {{"model", {path("out-6")}}, {"activations", {"int16"}}});
  EXPECT_EQ(run(cmd::kEval, eval)["models"][0]["kl"], builds[1]["kl"]);
  EXPECT_FALSE(fs::exists(path("out-{}.partial-bitsmith")));
}

TEST(Options, EachCommandHasEachNameOnceAndValidDefaults) {
  for (Commands command = 1; command < cmd::kAll; command *= 2) {
    Options options(command);
    std::set<std::string> keywords;
    for (Option* option : options.all()) {
      EXPECT_TRUE(keywords.insert(option->keyword()).second) << option->names;
      EXPECT_NE(option->help.empty(), option->traits.refusal.empty()) << option->names;
      if (!option->words().empty()) option->set(option->words());
    }
  }
}

TEST(Options, ANumberIsTakenExactlyIfItIsInRange) {
  std::mt19937_64 random(2);
  Options options(cmd::kPlan);
  for (int trial = 0; trial < 500; ++trial) {
    const auto number = static_cast<int64_t>(random()) >> (random() % 64);
    const auto set = [&] { options.set("probe_tokens", {std::to_string(number)}); };
    if (number < 16 || number > 1'048'576) {
      EXPECT_THAT(error_of(set), HasSubstr("from 16 to 1,048,576"));
    } else {
      set();
      EXPECT_EQ(*options.probe_tokens, number);
    }
  }
  for (const char* word : {"1e3", "32.0", "32x", "99999999999999999999"}) {
    EXPECT_THAT(error_of([&] { options.probe_tokens.set({word}); }), HasSubstr("--probe-tokens"));
  }
}

}  // namespace
}  // namespace bitsmith::testing
