#include "calibrate/checkpoint.h"

#include <nlohmann/json.hpp>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "calibrate/piece_sizes.h"

namespace bitsmith {

namespace {

constexpr int kCheckpointVersion = 1;

int64_t bytes_of(ConstRows rows) { return rows.rows * rows.cols * int64_t{sizeof(float)}; }

int64_t bytes_of(const LayerSweep& stream) {
  return stream.rows() * (stream.hidden().cols() + stream.carried().cols()) * int64_t{sizeof(float)};
}

std::string sha256_of(const File& file) {
  Sha256 hash;
  std::vector<uint8_t> piece(1 << 20);
  for (int64_t offset = 0, size = file.size(); offset < size; offset += std::ssize(piece)) {
    piece.resize(std::min<int64_t>(std::ssize(piece), size - offset));
    file.read_at(offset, piece.data(), std::ssize(piece));
    hash.add(piece.data(), piece.size());
  }
  return hash.finish();
}

void read_stream(const File& file, int64_t offset, LayerSweep& stream) {
  RowBuffer buffer;
  for (RowStore* store : {&stream.hidden(), &stream.carried()}) {
    for (int64_t first = 0; first < stream.rows() && store->cols() > 0; first += kChunkRows) {
      const Rows chunk = buffer.resize(std::min(kChunkRows, stream.rows() - first), store->cols());
      file.read_at(offset, chunk.data, bytes_of(chunk));
      offset += bytes_of(chunk);
      store->write(first, chunk);
    }
  }
}

CalibrationReport with_saved_counts(CalibrationReport report, const Json& saved) {
  report.fallbacks = saved.at("uncalibrated_matrices");
  for (const Json& layer : saved.at("experts")) {
    report.coverage.push_back({layer.at("layer"), layer.at("unreached"), layer.at("rare"), layer.at("fewest_tokens"),
                               layer.at("median_tokens")});
  }
  return report;
}

}  // namespace

Json to_json(const CalibrationReport& report) {
  Json experts = Json::array();
  for (const ExpertCoverage& layer : report.coverage) {
    experts.push_back({{"layer", layer.layer},
                       {"unreached", layer.unreached},
                       {"rare", layer.rare},
                       {"fewest_tokens", layer.fewest_tokens},
                       {"median_tokens", layer.median_tokens}});
  }
  return {{"tokens", report.tokens},
          {"sequences", report.sequences},
          {"text_sha256", report.text_sha256},
          {"uncalibrated_matrices", report.fallbacks},
          {"experts", experts}};
}

fs::path Checkpoint::rows_path(int finished_layers) const {
  return folder_ / fmt::format("calibration-rows-{}.f32", finished_layers % 2);
}

int Checkpoint::restore(Streams& streams, CalibrationReport& report) const {
  if (folder_.empty() || !fs::exists(record_path())) return 0;
  int finished = 0;
  try {
    const Json record = read_json(record_path());
    if (record.at("version") == kCheckpointVersion && record.at("bitsmith") == code_hash() &&
        record.at("report").at("text_sha256") == report.text_sha256) {
      const int layers = record.at("finished_layers");
      const File file(rows_path(layers), File::Open::kRead);
      if (file.size() == bytes_of(streams.teacher) + bytes_of(streams.student) &&
          record.at("rows_sha256") == sha256_of(file)) {
        report = with_saved_counts(report, record.at("report"));
        finished = layers;
      }
    }
  } catch (const std::exception&) {
    finished = 0;
  }
  if (finished > 0) {
    const File file(rows_path(finished), File::Open::kRead);
    read_stream(file, 0, streams.teacher);
    read_stream(file, bytes_of(streams.teacher), streams.student);
  } else {
    note("The saved calibration is damaged or was made from other text or by other code; starting again");
    fs::remove(record_path());
  }
  return finished;
}

void Checkpoint::save(int finished_layers, const Streams& streams, const CalibrationReport& report) const {
  if (folder_.empty()) return;
  const File file(rows_path(finished_layers), File::Open::kCreate);
  Sha256 hash;
  int64_t offset = 0;
  RowBuffer buffer;
  for (const RowStore* store :
       {&streams.teacher.hidden(), &streams.teacher.carried(), &streams.student.hidden(), &streams.student.carried()}) {
    for (int64_t first = 0; first < store->rows() && store->cols() > 0; first += kChunkRows) {
      const ConstRows chunk = store->read(first, std::min(kChunkRows, store->rows() - first), buffer);
      file.write_at(offset, chunk.data, bytes_of(chunk));
      hash.add(chunk.data, bytes_of(chunk));
      offset += bytes_of(chunk);
    }
  }
  file.sync();
  write_json(record_path(), {{"version", kCheckpointVersion},
                             {"bitsmith", code_hash()},
                             {"finished_layers", finished_layers},
                             {"rows_sha256", hash.finish()},
                             {"report", to_json(report)}});
  fs::remove(rows_path(finished_layers + 1));
}

}  // namespace bitsmith
