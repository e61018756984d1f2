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

// Calls rows_of(store, first row, rows, offset in the file, buffer) for each piece of the streams, on all threads, and
// returns one hash of all that it gave.
template <class RowsOf>
std::string hash_pieces(const Streams& streams, ThreadPool& pool, const RowsOf& rows_of) {
  constexpr int64_t kPieceRows = 128;
  Sha256 all;
  int64_t offset = 0;
  for (const RowStore* store :
       {&streams.teacher.hidden(), &streams.teacher.carried(), &streams.student.hidden(), &streams.student.carried()}) {
    const int64_t row_bytes = store->cols() * int64_t{sizeof(float)};
    std::vector<std::string> hashes(row_bytes > 0 ? ceil_div(store->rows(), kPieceRows) : 0);
    pool.parallel_for(std::ssize(hashes), [&](int64_t piece, int) {
      const int64_t first = piece * kPieceRows;
      RowBuffer buffer;
      const ConstRows rows =
          rows_of(*store, first, std::min(kPieceRows, store->rows() - first), offset + first * row_bytes, buffer);
      hashes[piece] = Sha256().add(rows.data, bytes_of(rows)).finish();
    });
    for (const std::string& hash : hashes) all.add(hash);
    offset += store->rows() * row_bytes;
  }
  return all.finish();
}

std::string sha256_of(const File& file, const Streams& streams, ThreadPool& pool) {
  return hash_pieces(streams, pool,
                     [&](const RowStore& store, int64_t, int64_t count, int64_t offset, RowBuffer& buffer) {
                       const Rows rows = buffer.resize(count, store.cols());
                       file.read_at(offset, rows.data, bytes_of(rows));
                       return rows;
                     });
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
          record.at("rows_sha256") == sha256_of(file, streams, pool_)) {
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
  const std::string hash = hash_pieces(
      streams, pool_, [&](const RowStore& store, int64_t first, int64_t count, int64_t offset, RowBuffer& buffer) {
        const ConstRows rows = store.read(first, count, buffer);
        file.write_at(offset, rows.data, bytes_of(rows));
        return rows;
      });
  file.sync();
  write_json(record_path(), {{"version", kCheckpointVersion},
                             {"bitsmith", code_hash()},
                             {"finished_layers", finished_layers},
                             {"rows_sha256", hash},
                             {"report", to_json(report)}});
  fs::remove(rows_path(finished_layers + 1));
}

}  // namespace bitsmith
