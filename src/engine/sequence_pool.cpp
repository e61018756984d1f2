#include "engine/sequence_pool.h"

#include <algorithm>
#include <utility>

#include "base/system.h"

namespace bitsmith {

namespace {

// A request waits for another to compute a start that they share, if that saves this many tokens.
constexpr int64_t kTokensWorthWaiting = 256;

}  // namespace

SequencePool::SequencePool(const MemoryBudget& budget, const EngineOptions& options, bool state_cuts_back)
    : budget_(budget),
      caching_(options.cache_bytes > 0 && options.cache_entries > 0),
      state_cuts_back_(state_cuts_back),
      byte_cache_(options.byte_cache),
      reserved_answer_tokens_(options.reserved_answer_tokens),
      scheduler_(budget.batch),
      cache_(options.cache_bytes, options.cache_entries, options.cache_block) {}

RequestId SequencePool::add(Answer answer) {
  const RequestId id = next_id_++;
  sequences_.emplace(id, Sequence{std::move(answer)});
  scheduler_.add(id);
  return id;
}

Sequence* SequencePool::find(RequestId id) {
  const auto found = sequences_.find(id);
  return found == sequences_.end() ? nullptr : &found->second;
}

void SequencePool::remove(RequestId id) {
  scheduler_.remove(id);
  sequences_.erase(id);
}

void SequencePool::cancel(RequestId id) {
  Sequence* sequence = find(id);
  if (sequence == nullptr) return;
  const Sequence ended = std::move(*sequence);
  remove(id);
  if (is_cached(ended) && ended.position > ended.cached_tokens && ended.position < ended.prompt_length()) {
    cache_.insert(ended.request(), ended.position, ended.state);
    fit_cache();
  }
}

void SequencePool::clear() {
  while (!empty()) remove(sequences_.begin()->first);
}

const StepPlan& SequencePool::plan_step() {
  extend_reservations();
  start_waiting();
  fit_cache();
  return scheduler_.plan_step();
}

void SequencePool::advance(RequestId id, int64_t rows) {
  sequences_.at(id).position += rows;
  scheduler_.advance(id, rows);
}

void SequencePool::hold(RequestId id, std::span<const float> logits) {
  sequences_.at(id).held_logits.assign(logits.begin(), logits.end());
  scheduler_.hold(id, true);
}

std::vector<float> SequencePool::release(RequestId id) {
  scheduler_.hold(id, false);
  return std::exchange(sequences_.at(id).held_logits, {});
}

std::vector<RequestId> SequencePool::held() const {
  std::vector<RequestId> ids;
  for (const auto& [id, sequence] : sequences_) {
    if (!sequence.held_logits.empty()) ids.push_back(id);
  }
  return ids;
}

void SequencePool::offer_snapshot(const Sequence& sequence) {
  if (std::ranges::count(sequence.snapshot_points, sequence.position) == 0) return;
  cache_.insert(sequence.request(), sequence.position, sequence.state);
  fit_cache();
}

std::optional<RequestId> SequencePool::recover() {
  const bool had_company = cache_.entries() > 0 || scheduler_.running() > 1;
  cache_.shrink(-1);
  for (auto entry = sequences_.rbegin(); entry != sequences_.rend(); ++entry) {
    auto& [id, sequence] = *entry;
    if (!sequence.is_running()) continue;
    if (!had_company && (sequence.runs_alone || !caching_)) return id;
    sequence.runs_alone = true;
    restart(id, sequence);
  }
  return std::nullopt;
}

EngineLoad SequencePool::load() const {
  return {scheduler_.waiting(), scheduler_.running(), cache_.bytes(), cache_.entries(), reserved_bytes(), restarts_};
}

int64_t SequencePool::next_reservation(const Sequence& sequence) const {
  return std::min(sequence.prompt_length() + *sequence.request().max_tokens,
                  sequence.length() + reserved_answer_tokens_);
}

int64_t SequencePool::reserved_bytes() const {
  int64_t bytes = 0;
  for (const auto& [id, sequence] : sequences_) {
    if (sequence.is_running()) bytes += budget_.bytes_for(sequence.reserved_positions);
  }
  return bytes;
}

void SequencePool::extend_reservations() {
  for (auto& [id, sequence] : sequences_) {
    if (sequence.is_running() && sequence.length() > sequence.reserved_positions) {
      sequence.reserved_positions = next_reservation(sequence);
    }
  }
  // The context is what one request can hold, so the oldest always goes on.
  for (auto entry = sequences_.rbegin(); reserved_bytes() > budget_.state_bytes; ++entry) {
    if (entry->second.is_running()) restart(entry->first, entry->second);
  }
}

void SequencePool::start_waiting() {
  const auto is_alone = [](const auto& entry) { return entry.second.is_running() && entry.second.runs_alone; };
  for (int64_t place = 0; place < scheduler_.waiting() && scheduler_.has_room();) {
    const RequestId id = scheduler_.queue()[place];
    Sequence& sequence = sequences_.at(id);
    // Later ones do not pass a request that waits for memory, or it might wait for ever.
    if (reserved_bytes() + budget_.bytes_for(next_reservation(sequence)) > budget_.state_bytes) return;
    if (sequence.runs_alone ? scheduler_.running() > 0 : std::ranges::any_of(sequences_, is_alone)) return;
    if (waits_for_shared_prefix(sequence)) {
      ++place;
    } else {
      start(id, sequence);
    }
  }
}

bool SequencePool::waits_for_shared_prefix(const Sequence& sequence) {
  if (!is_cached(sequence) || sequence.request().prompt_logprobs) return false;
  const int64_t most = sequence.prompt_length() - 1;
  for (auto& [id, other] : sequences_) {
    if (!other.is_running() || other.position >= other.prompt_length()) continue;
    const int64_t shared = std::min(cache_.reusable(sequence.request(), other.request()), most);
    if (shared <= other.position || shared < cache_.find(sequence.request(), most).length + kTokensWorthWaiting)
      continue;
    if (std::ranges::count(other.snapshot_points, shared) == 0) {
      other.snapshot_points.push_back(shared);
      scheduler_.add_border(id, shared);
    }
    return true;
  }
  return false;
}

void SequencePool::start(RequestId id, Sequence& sequence) {
  const Request& request = sequence.request();
  // The last token always runs, because its logits are needed. A prompt that is scored needs them all.
  const bool scored = request.prompt_logprobs && !sequence.has_answered();
  const auto skippable = std::span(request.prompt).first(scored ? 0 : request.prompt.size() - 1);
  PrefixCache::Match match = is_cached(sequence) ? cache_.find(request, std::ssize(skippable)) : PrefixCache::Match();
  if (const SequenceSnapshot* own = request.start.get(); own != nullptr && own->byte_cache == byte_cache_) {
    const int64_t length = own->usable_length(shared_length(skippable, own->tokens));
    if (length > match.length) match = {own, length, match.shared};
  }
  sequence.snapshot_points.clear();
  if (is_cached(sequence)) {
    sequence.snapshot_points =
        state_cuts_back_ ? std::vector{sequence.prompt_length()} : snapshot_points(request, match.length, match.shared);
  }
  scheduler_.start(id, sequence.prompt_length(), match.length, sequence.snapshot_points);
  sequence.reserved_positions = next_reservation(sequence);
  sequence.position = match.length;
  if (!sequence.has_answered()) sequence.cached_tokens = match.length;
  if (sequence.started_at == 0) sequence.started_at = monotonic_seconds();
  // Last, so that if the copy runs out of memory, recover() finds the request running.
  if (match.snapshot != nullptr) sequence.state = match.snapshot->state_after(match.length);
}

void SequencePool::restart(RequestId id, Sequence& sequence) {
  sequence.state = {};
  sequence.held_logits = {};
  sequence.position = sequence.reserved_positions = 0;
  scheduler_.put_back(id);
  ++restarts_;
}

void SequencePool::fit_cache() {
  const int64_t room = budget_.state_bytes - reserved_bytes();
  if (cache_.bytes() <= room) return;
  std::vector<const SequenceState*> in_use;
  for (const auto& [id, sequence] : sequences_) in_use.push_back(&sequence.state);
  cache_.shrink(room, in_use);
}

}  // namespace bitsmith
