#include "corpus/shipped_text.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.h"
#include "corpus/shipped_pieces.h"
#include "corpus/text_sample.h"

namespace bitsmith {

namespace {

using Pieces = std::vector<const ShippedPiece*>;

std::map<std::string_view, Pieces> pieces_by_kind(std::string_view use) {
  std::map<std::string_view, Pieces> kinds;
  for (const ShippedPiece& piece : shipped_pieces()) {
    if (piece.use == use) kinds[piece.kind].push_back(&piece);
  }
  return kinds;
}

// Kinds that are many kinds in one get more.
int64_t share_of(std::string_view kind) {
  if (kind == "code" || kind == "languages") return 4;
  return kind == "chats" || kind == "agents" ? 2 : 1;
}

class PieceEncoder {
 public:
  explicit PieceEncoder(TextReader& reader) : reader_(reader) {}

  Sequence encode(const ShippedPiece& piece) {
    if (!piece.name.ends_with(".json")) return reader_.tokenizer().encode(piece.text);
    Sequence tokens = reader_.tokenizer().encode(reader_.render_whole_chat(parse_json(piece.text, piece.name)));
    const int64_t repeated = repeated_start(tokens);
    chats_.push_back(tokens);
    tokens.erase(tokens.begin(), tokens.begin() + repeated);
    return tokens;
  }

 private:
  // How many first tokens to leave out because an earlier chat had them.
  int64_t repeated_start(const Sequence& tokens) const {
    constexpr int64_t kLongestOpening = 16;
    int64_t shared = 0;
    for (const Sequence& earlier : chats_)
      shared = std::max<int64_t>(shared, std::ranges::mismatch(tokens, earlier).in1 - tokens.begin());
    if (shared <= kLongestOpening || shared == std::ssize(tokens)) return 0;
    // The chat then starts with the marker that opens a turn, if the preamble is whole turns.
    const Token opening = tokens[tokens.front() == reader_.begin_token() ? 1 : 0];
    for (int64_t start = shared - 1; start >= shared - kLongestOpening; --start) {
      if (tokens[start] == opening) return start;
    }
    return shared;
  }

  TextReader& reader_;
  std::vector<Sequence> chats_;
};

// Gives one piece of each document in turn, then a second one of each, and so on.
class KindSampler {
 public:
  KindSampler(std::string_view kind, const Pieces& documents) : share_(share_of(kind)) {
    for (const size_t index : spread_order(documents.size())) unread_.push_back(documents[index]);
  }

  bool empty() const { return unread_.empty() && read_.empty(); }
  double progress() const { return static_cast<double>(given_) / static_cast<double>(share_); }

  Sequence next(PieceEncoder& encoder, int64_t piece_tokens, std::optional<Token> begin) {
    if (!unread_.empty()) {
      const Sequence tokens = encoder.encode(*unread_.front());
      unread_.pop_front();
      // Pieces of equal length, so that none is a stub. Which of them comes first changes from one document to the
      // next.
      const int64_t room = std::max<int64_t>(piece_tokens - 1, 1), count = ceil_div(std::ssize(tokens), room);
      std::vector<Sequence>& pieces = read_.emplace_front();
      cut_pieces(tokens, std::min(ceil_div(std::ssize(tokens), count) + 1, piece_tokens), begin, pieces);
      std::rotate(pieces.begin(), pieces.begin() + std::ssize(unread_) % std::ssize(pieces), pieces.end());
    }
    std::vector<Sequence> pieces = std::move(read_.front());
    read_.pop_front();
    Sequence piece = std::move(pieces.back());
    pieces.pop_back();
    if (!pieces.empty()) read_.push_back(std::move(pieces));
    given_ += std::ssize(piece);
    return piece;
  }

 private:
  int64_t share_, given_ = 0;
  std::deque<const ShippedPiece*> unread_;
  std::deque<std::vector<Sequence>> read_;  // the pieces that each document has left
};

}  // namespace

std::vector<Sequence> sample_shipped_calibration(TextReader& reader, int64_t tokens, int64_t piece_tokens) {
  PieceEncoder encoder(reader);
  std::vector<KindSampler> kinds;
  for (const auto& [kind, documents] : pieces_by_kind("calibration")) kinds.emplace_back(kind, documents);
  std::vector<Sequence> text;
  while (tokens > 0 && !kinds.empty()) {
    const auto kind = std::ranges::min_element(kinds, {}, &KindSampler::progress);
    tokens -= std::ssize(text.emplace_back(kind->next(encoder, piece_tokens, reader.begin_token())));
    if (kind->empty()) kinds.erase(kind);
  }
  return text;
}

std::vector<KindOfText> shipped_evaluation_windows(TextReader& reader, int64_t context, int64_t max_tokens) {
  PieceEncoder encoder(reader);
  std::vector<KindOfText> kinds;
  Sequence whole;
  for (auto& [kind, documents] : pieces_by_kind("evaluation")) {
    // The longest comes first, so that a long window lies within it.
    std::ranges::stable_sort(documents, std::greater(),
                             [](const ShippedPiece* piece) { return std::strlen(piece->text); });
    Sequence tokens;
    for (const ShippedPiece* piece : documents) {
      const Sequence own = encoder.encode(*piece);
      tokens.insert(tokens.end(), own.begin(), own.end());
    }
    kinds.push_back({std::string(kind), cut_windows(tokens, context, reader.begin_token())});
    whole.insert(whole.end(), tokens.begin(), tokens.end());
  }
  if (std::ranges::any_of(kinds, [](const KindOfText& kind) { return kind.windows.empty(); })) {
    kinds = {{"all kinds", cut_windows(whole, context, reader.begin_token())}};
  }

  std::vector<size_t> counts(kinds.size());
  for (int64_t left = max_tokens / context, before = 0; std::exchange(before, left) != left;) {
    for (size_t k = 0; k < kinds.size() && left > 0; ++k) {
      if (counts[k] == kinds[k].windows.size()) continue;
      ++counts[k];
      --left;
    }
  }
  for (size_t k = 0; k < kinds.size(); ++k) {
    // The middle of each of that many equal stretches.
    std::vector<Sequence> taken;
    for (size_t i = 0; i < counts[k]; ++i)
      taken.push_back(kinds[k].windows[(2 * i + 1) * kinds[k].windows.size() / (2 * counts[k])]);
    kinds[k].windows = std::move(taken);
  }
  std::erase_if(kinds, [](const KindOfText& kind) { return kind.windows.empty(); });
  return kinds;
}

}  // namespace bitsmith
