#include "synth/synth.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/layouts.h"
#include "checkpoint/output_config.h"
#include "checkpoint/work_folder.h"
#include "format/float_modes.h"
#include "model/tensor_locator.h"
#include "synth/synth_text.h"
#include "synth/synth_weights.h"

namespace bitsmith {

namespace {

// The layers and token ids of the synthetic model in place of the config's.
Json synth_config(const Json& original, std::optional<int> layers) {
  Json json = dense_config(original, DType::kBf16, false);
  json["eos_token_id"] = kSynthEndOfTurn;
  for (const char* key : {"bos_token_id", "pad_token_id"}) json.erase(key);
  Json& fields = text_fields(json);
  fields["eos_token_id"] = kSynthEndOfTurn;
  for (const char* key : {"bos_token_id", "pad_token_id"}) fields.erase(key);
  if (!layers) return json;
  if (*layers < 1 || *layers > 1024) fail(ErrorKind::kUsage, "--layers is {}; give 1 to 1024", *layers);
  return with_layer_count(json, *layers);
}

// The FP8 releases leave the embedding, the head and the small gates in BF16. Fused experts stay so too, unless each
// part holds whole blocks, and so do tensors that a source holds in another order.
bool is_fp8_in_releases(const TensorInfo& tensor) {
  const bool apart = tensor.sources.empty() || (tensor.count == 1 && tensor.sources.front().parts == 1) ||
                     std::ranges::any_of(tensor.sources, &SourceName::by_expert);
  return tensor.layer != kOutsideLayers && !tensor.streamed && tensor.tensor_class != TensorClass::kUnquantized &&
         (tensor.sources.empty() || tensor.sources.front().packing == Packing::kRows) &&
         (apart || tensor.rows % kTileRowStep == 0);
}

// Only gains have an offset, and they are one row.
void subtract_offset(Rows values, float offset) {
  for (float& value : values.row(0)) value -= offset;
}

std::vector<TensorInfo> synth_tensors(const ModelConfig& config, SynthFormat format) {
  std::vector<TensorInfo> tensors = config.tensors();
  for (TensorInfo& tensor : tensors) {
    tensor.copied = format == SynthFormat::kMlx && tensor.published_as_mxfp4 && tensor.cols % kMxfp4->group == 0;
  }
  return tensors;
}

class Synthesizer {
 public:
  Synthesizer(const ModelConfig& config, const SynthOptions& options)
      : config_(config),
        format_(options.format),
        weights_(config, options.seed),
        blueprint_(make_blueprint(load_recipe("mixed-4bit"), synth_tensors(config, format_), DType::kBf16)) {}

  const Blueprint& blueprint() const { return blueprint_; }

  void write(const fs::path& folder, const HuggingFaceLayout& names, ThreadPool& pool) const {
    const std::vector<TensorLayout> layout =
        format_ == SynthFormat::kMlx ? mlx_layout(blueprint_) : source_layout(names);
    const ShardWriter shards = create_shards(folder, layout, format_ == SynthFormat::kMlx ? "mlx" : "pt");
    std::vector<RowBuffer> buffers(pool.size());
    Progress progress("writing", blueprint_.parameters());
    for (const TensorChoice& choice : blueprint_.tensors) {
      const TensorInfo& tensor = choice.tensor;
      if (!tensor.integers.empty()) {
        shards.write(format_ == SynthFormat::kMlx ? tensor.name : names.place(tensor, 0).name, 0,
                     integer_bytes(tensor));
        continue;
      }
      if (format_ != SynthFormat::kMlx && names.is_rearranged(tensor)) {
        names.write_rearranged(shards, config_.layer(tensor.layer), tensor, pool,
                               [&](const TensorInfo& member, int64_t expert, Rows values) {
                                 weights_.draw_matrix(member, expert, values);
                               });
        progress.advance(tensor.parameters());
        continue;
      }
      for_each_tile(tensor, pool, &progress, [&](const Tile& tile, int worker) {
        const int64_t row = tile.expert * tensor.rows + tile.first_row;
        if (tensor.copied) {
          const Mxfp4Tile drawn = weights_.draw_mxfp4(tensor, tile);
          write_mxfp4_rows(shards, tensor, row,
                           {tile.rows, tensor.cols, SmallFloats{kMxfp4, drawn.codes, drawn.scales}});
          return;
        }
        if (format_ == SynthFormat::kMlx && choice.spec) {
          write_affine_rows(shards, tensor.name, row, weights_.draw_codes(tensor, tile, *choice.spec));
          return;
        }
        const Rows values = buffers[worker].resize(tile.rows, tensor.cols);
        weights_.draw(tensor, tile, values);
        if (format_ == SynthFormat::kMlx) {
          subtract_offset(values, tensor.offset_in_mlx());
          BITSMITH_CHECK(write_dense_rows(shards, mlx_stored_name(tensor), row, values, DType::kBf16));
        } else {
          write_source_tile(shards, names.place(tensor, tile.expert), tensor, tile, values);
        }
      });
    }
    shards.write_index(blueprint_.parameters());
  }

 private:
  bool is_fp8(const TensorInfo& tensor) const { return format_ == SynthFormat::kFp8 && is_fp8_in_releases(tensor); }

  std::vector<TensorLayout> source_layout(const HuggingFaceLayout& names) const {
    std::vector<TensorLayout> layout;
    for (const TensorChoice& choice : blueprint_.tensors) {
      const TensorInfo& tensor = choice.tensor;
      for (const TensorLayout& stored : names.stored(tensor, is_fp8(tensor) ? DType::kFp8 : DType::kBf16)) {
        layout.push_back(stored);
        if (!is_fp8(tensor)) continue;
        Shape blocks = stored.shape;
        for (int64_t& side : std::span(blocks).last(2)) side = ceil_div(side, kTileRowStep);
        layout.push_back({stored.name + "_scale_inv", DType::kBf16, blocks});
      }
    }
    return layout;
  }

  void write_source_tile(const ShardWriter& shards, const HuggingFaceLayout::Place& place, const TensorInfo& tensor,
                         const Tile& tile, Rows values) const {
    subtract_offset(values, tensor.offset_in_source());
    if (!is_fp8(tensor)) {
      BITSMITH_CHECK(write_dense_rows(shards, place.name, place.first_row + tile.first_row, values, DType::kBf16));
      return;
    }
    for (int64_t first = 0; first < tile.rows; first += kTileRowStep) {
      const Fp8Tile fp8 = round_to_fp8(values.slice_rows(first, std::min(kTileRowStep, tile.rows - first)));
      const int64_t row = place.first_row + tile.first_row + first;
      shards.write(place.name, row * tensor.cols, fp8.codes);
      BITSMITH_CHECK(write_dense_rows(shards, place.name + "_scale_inv", row / kTileRowStep,
                                      {fp8.scales.data(), 1, std::ssize(fp8.scales)}, DType::kBf16));
    }
  }

  const ModelConfig& config_;
  SynthFormat format_;
  SynthWeights weights_;
  Blueprint blueprint_;
};

}  // namespace

void synthesize_from_file(const fs::path& path, const fs::path& output, const SynthOptions& options, ThreadPool& pool) {
  const fs::path file = fs::is_directory(path) ? path / "config.json" : path;
  const std::string name = file.string();
  Inputs inputs;
  inputs.add_file(file);
  // The config may be that of a real model.
  if (file.filename() == kConfigName) inputs.add_model(fs::absolute(file).parent_path());
  const Json original = read_json(file);
  if (parse_model_config(original, name).vocab < kMinSynthVocab) {
    fail(ErrorKind::kInput, "{}: vocab_size is too small for a byte-level tokenizer; give at least {}", name,
         kMinSynthVocab);
  }
  Json json = synth_config(original, options.layers);
  const ModelConfig config = parse_model_config(json, name);
  const HuggingFaceLayout names{config.source_prefixes, options.format == SynthFormat::kFp8};
  const Synthesizer synthesizer(config, options);
  if (options.format == SynthFormat::kMlx) {
    json = mlx_config(json, synthesizer.blueprint(), {.stops = {kSynthEndOfText, kSynthEndOfTurn}}, false);
  } else if (options.format == SynthFormat::kFp8) {
    json["quantization_config"] = parse_json(
        R"({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]})",
        name);
  }
  const std::string job = fmt::format("synth {} {}", options.seed, dump_json(json));
  WorkFolder work(output, {{output}, options.overwrite, job}, inputs, pool);
  const StepFolder folder = work.step("weights", job);
  if (!folder.load().is_null()) return work.publish({&folder, 1});
  write_synth_tokenizer(folder.path(), config.vocab);
  check_output_names(output, inputs, names_made_from(folder.path(), false));
  synthesizer.write(folder.path(), names, pool);
  write_json(folder.path() / kConfigName, json);
  folder.save_whole();
  work.publish({&folder, 1});
}

}  // namespace bitsmith
