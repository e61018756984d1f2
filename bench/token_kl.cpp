// Every token's KL from the source, for builds that are made to choose the source's experts. A swapped expert costs
// much and comes by chance, so with free routes a few tokens hide the difference between two builds.
// It prints JSON, [build][text][window][token], for quality.py.
// usage: bench_token_kl THREADS WINDOWS SOURCE BUILD... -- TEXT...
#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "corpus/text_reader.h"
#include "eval/head_scores.h"
#include "eval/passages.h"
#include "eval/scored_model.h"
#include "hub/hub.h"

namespace {

using namespace bitsmith;

// Tokens of one window are much alike, so many short ones tell more than a few long ones.
constexpr int64_t kWindow = 64, kFirstScored = 3, kScored = kWindow - 1 - kFirstScored;

const SweepOptions kTeacher{.activations = Activations::kBf16}, kStudent{.activations = Activations::kInt8};

Passages spread_windows(TextReader& reader, std::span<const std::string> texts, int64_t count) {
  Passages passages;
  for (const std::string& text : texts) {
    const std::vector<Sequence> windows = cut_windows(reader.read_start(text), kWindow, reader.begin_token());
    if (std::ssize(windows) < count) {
      fail(ErrorKind::kInput, "{} fills {} windows of the {} wanted; give a longer file", text, windows.size(), count);
    }
    for (int64_t i = 0; i < count; ++i) passages.add(windows[i * std::ssize(windows) / count], kFirstScored);
  }
  return passages;
}

// The head's inputs. An empty `routes` is filled, with an entry for each branch; a full one is followed.
RowStore run_model(const TensorSource& model, const Passages& passages, std::vector<Routes>& routes, Backend& backend) {
  const bool leads = routes.empty();
  const SweepOptions& options = leads ? kTeacher : kStudent;
  const Weights outer(model, kOutsideLayers);
  LayerSweep sweep(backend, outer, passages.inputs(), options);
  size_t next = 0;
  for (int index = 0; index < model.config().layer_count(); ++index) {
    const Weights layer(model, index);
    for (const Branch& branch : layer.layer().branches) {
      if (leads) {
        routes.push_back(sweep.run_branch_and_record(branch, layer));
      } else {
        sweep.run_branch(branch, layer, routes.at(next++));
      }
    }
    layer.release();
  }
  return passages.scored_rows(std::move(sweep), outer, options);
}

Json by_text_and_window(std::span<const TokenScore> scores, int64_t windows) {
  Json texts = Json::array();
  for (int64_t token = 0; token < std::ssize(scores); ++token) {
    texts[token / kScored / windows][token / kScored % windows].push_back(scores[token].kl);
  }
  return texts;
}

Json score_builds(const std::string& source_name, std::span<const std::string> builds,
                  std::span<const std::string> texts, int64_t windows, Backend& backend) {
  const ModelFiles source(resolve_model(source_name));
  TextReader reader(source.folder(), source.config().vocab);
  const Passages passages = spread_windows(reader, texts, windows);
  std::vector<std::unique_ptr<TensorSource>> models;
  int vocab = source.config().vocab;  // a GGUF file may lack spare rows at the end
  for (const std::string& build : builds) {
    models.push_back(open_scored_model({build, build}, source_name, source, reader.tokenizer()));
    vocab = std::min(vocab, models.back()->config().vocab);
  }

  std::vector<Routes> routes;
  std::deque<RowStore> rows;
  std::vector<HeadInput> heads;
  const auto add = [&](const std::string& name, const TensorSource& model, Activations activations) {
    rows.push_back(run_model(model, passages, routes, backend));
    const MatrixView head = Weights(model, kOutsideLayers).matrix(kHeadSlot).slice_rows(0, vocab);
    heads.push_back({name, head, &rows.back(), true, activations, model.config().logit_cap});
  };
  add(source_name, source, kTeacher.activations);
  for (size_t i = 0; i < builds.size(); ++i) add(builds[i], *models[i], kStudent.activations);

  const auto scores = score_heads(backend, heads, passages.targets());
  Json result = Json::array();
  for (size_t i = 1; i < scores.size(); ++i) result.push_back(by_text_and_window(scores[i], windows));
  return result;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto dashes = std::ranges::find(words, "--");
  if (dashes - words.begin() < 4 || words.end() - dashes < 2 || std::stoi(words[0]) < 1 || std::stoi(words[1]) < 1) {
    fmt::print(stderr, "usage: bench_token_kl THREADS WINDOWS SOURCE BUILD... -- TEXT...\n");
    return 2;
  }
  ThreadPool pool(std::stoi(words[0]));
  const auto backend = make_backend("cpu", pool);
  const Json scores =
      score_builds(words[2], {words.begin() + 3, dashes}, {dashes + 1, words.end()}, std::stoi(words[1]), *backend);
  fmt::print("{}\n", scores.dump());
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
