#include "store/shared_state.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "store/paths.h"

namespace bitsmith {

namespace {

constexpr int64_t kBroadcastBytes = 4 << 20;

// Shards are mostly holes until they are done, and zeros are not sent.
void broadcast_file(Team& team, const fs::path& path, int64_t size) {
  const File file(path, team.leads() ? File::Open::kRead : File::Open::kCreate);
  if (!team.leads()) file.resize(size);
  std::vector<uint8_t> piece;
  for (int64_t offset = 0; offset < size; offset += kBroadcastBytes) {
    team.broadcast([&](Parcel& parcel) {
      if (!parcel.arriving()) {
        piece.resize(std::min(kBroadcastBytes, size - offset));
        file.read_at(offset, piece.data(), std::ssize(piece));
        if (std::ranges::all_of(piece, std::logical_not())) piece.clear();
      }
      parcel.list(piece);
      if (parcel.arriving()) file.write_at(offset, piece.data(), std::ssize(piece));
    });
  }
}

}  // namespace

Json from_first_rank(Team& team, const Json& own) {
  std::string text;
  team.broadcast([&](Parcel& parcel) {
    if (!parcel.arriving()) text = dump_json(own);
    parcel.list(text);
  });
  return team.leads() ? own : parse_json(text, "a message from rank 0");
}

void broadcast_rows(Team& team, RowStore& store) {
  const int64_t step = ceil_div(kBroadcastBytes, store.cols() * int64_t{sizeof(float)});
  for (int64_t first = 0; first < store.rows(); first += step) {
    team.broadcast([&](Parcel& parcel) { store.carry(first, std::min(step, store.rows() - first), parcel); });
  }
}

void broadcast_step(Team& team, const StepFolder& folder) {
  if (team.size() == 1) return;
  Json saved;
  if (const Json record = team.leads() ? StepFolder::read_record(folder.path()) : Json(); !record.is_null()) {
    saved = {{"state", record["state"]}, {"sizes", Json::object()}};
    for (const std::string& name : files_in(folder.path())) saved["sizes"][name] = fs::file_size(folder.path() / name);
  }
  saved = from_first_rank(team, saved);
  if (saved.is_null()) return;
  for (const auto& [name, size] : saved["sizes"].items()) {
    if (!lies_in(folder.path() / name, folder.path()))
      fail(ErrorKind::kNetwork, "rank 0 sent the file {}, which lies outside the work folder", name);
    fs::create_directories((folder.path() / name).parent_path());
    broadcast_file(team, folder.path() / name, size);
  }
  if (!team.leads()) folder.save(saved["state"]);
}

}  // namespace bitsmith
