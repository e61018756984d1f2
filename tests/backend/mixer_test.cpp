#include <random>

#include "backend/kernel_suite.h"

namespace bitsmith::testing {
namespace {

// Runs one sequence in pieces that end at `ends`.
RowBuffer attend_in_pieces(Backend& backend, const AttentionShape& shape, ConstRows q, ConstRows k, ConstRows v,
                           Mode mode, std::initializer_list<int64_t> ends) {
  RowBuffer out(q.rows, shape.heads * shape.value_size());
  KvCache cache;
  int64_t first = 0;
  for (const int64_t end : ends) {
    const AttentionSlice slice{&cache, first, end - first};
    const auto piece = [&](auto rows) { return rows.slice_rows(first, end - first); };
    AttentionShape own = shape;
    if (own.mask != nullptr) own.mask += first * own.mask_stride;
    backend.attention(own, {&slice, 1}, piece(q), piece(k), piece(v), piece(out.view()), mode);
    first = end;
  }
  return out;
}

constexpr Mode kCacheModes[] = {{Activations::kFloat}, {Activations::kInt8}, {.byte_cache = true}};

// The reference rounds the cache as the kernels do, but not the queries and the shares.
float tolerance_of(Mode mode) { return mode.kv_bits() == 32 ? 1e-5F : 5e-4F; }

TEST_P(Kernels, AttentionMatchesHoweverTheSequenceIsCut) {
  for (const AttentionShape shape :
       {AttentionShape{6, 2, 22, 0.2F}, AttentionShape{2, 1, 80, 0.11F}, AttentionShape{1, 1, 64, 0.125F}}) {
    const int64_t width = int64_t{shape.kv_heads} * shape.head_dim;
    const RowBuffer q = random_rows(70, int64_t{shape.heads} * shape.head_dim, 3), k = random_rows(70, width),
                    v = random_rows(70, width);
    for (const Mode mode : kCacheModes) {
      const RowBuffer whole = attend_in_pieces(*tuned_alone_, shape, q, k, v, mode, {70});
      EXPECT_TRUE(rows_match(whole, attend_in_pieces(*reference_, shape, q, k, v, mode, {70}), tolerance_of(mode)))
          << describe(mode);
      EXPECT_TRUE(rows_match(attend_in_pieces(*tuned_, shape, q, k, v, mode, {1, 63, 64, 65, 70}), whole, 0));
    }
  }
}

TEST_P(Kernels, WindowedAttentionMatchesHoweverTheSequenceIsCut) {
  const RowBuffer q = random_rows(200, 32, 3), k = random_rows(200, 16), v = random_rows(200, 16);
  for (const int window : {1, 7, 64, 65}) {
    const AttentionShape shape{2, 1, 16, 0.25F, window};
    for (const Mode mode : kCacheModes) {
      const RowBuffer whole = attend_in_pieces(*tuned_alone_, shape, q, k, v, mode, {200});
      EXPECT_TRUE(
          rows_match(whole, attend_in_pieces(*reference_, shape, q, k, v, mode, {150, 200}), tolerance_of(mode)))
          << window;
      EXPECT_TRUE(rows_match(attend_in_pieces(*tuned_, shape, q, k, v, mode, {1, 64, 127, 128, 129, 200}), whole, 0));
    }
  }
}

TEST_P(Kernels, AttentionWithSinksOrNarrowValuesMatches) {
  const float sinks[] = {-1, 0.5F, 9, 200};
  for (const AttentionShape& shape : {AttentionShape{4, 2, 16, 0.25F, 7, 0, sinks},
                                      AttentionShape{3, 1, 72, 0.1F, 0, 64}, AttentionShape{4, 2, 20, 0.2F, 0, 6}}) {
    const RowBuffer q = random_rows(70, int64_t{shape.heads} * shape.head_dim, 3);
    const RowBuffer k = random_rows(70, int64_t{shape.kv_heads} * shape.head_dim),
                    v = random_rows(70, shape.kv_heads * shape.value_size());
    for (const Mode mode : kCacheModes) {
      const RowBuffer whole = attend_in_pieces(*tuned_alone_, shape, q, k, v, mode, {70});
      EXPECT_TRUE(rows_match(whole, attend_in_pieces(*reference_, shape, q, k, v, mode, {70}), tolerance_of(mode)));
      EXPECT_TRUE(rows_match(attend_in_pieces(*tuned_, shape, q, k, v, mode, {1, 64, 65, 70}), whole, 0));
    }
  }
}

TEST_P(Kernels, MaskedAttentionMatchesHoweverTheSequenceIsCut) {
  constexpr int64_t kRows = 530, kWords = 9;
  const RowBuffer q = random_rows(kRows, 14, 2), k = random_rows(kRows, 7), v = random_rows(kRows, 7);
  std::vector<uint64_t> mask(kRows * kWords);
  std::mt19937_64 random(1);
  const auto sparse_bits = [&] {
    const uint64_t half = random();
    return half & random();
  };
  // Every other row sees next to nothing of the first segment.
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t word = row % 2 * 4; word < kWords; ++word) mask[row * kWords + word] = sparse_bits();
    const int64_t seen = row - row / 40;
    mask[row * kWords + seen / 64] |= uint64_t{1} << seen % 64;
  }
  const AttentionShape shape{2, 1, 7, 0.3F, 0, 0, {}, mask.data(), kWords};
  for (const Mode mode : kCacheModes) {
    const RowBuffer whole = attend_in_pieces(*tuned_alone_, shape, q, k, v, mode, {kRows});
    EXPECT_TRUE(rows_match(whole, attend_in_pieces(*reference_, shape, q, k, v, mode, {kRows}), tolerance_of(mode)));
    EXPECT_TRUE(rows_match(attend_in_pieces(*tuned_, shape, q, k, v, mode, {1, 255, 257, 529, kRows}), whole, 0));
  }
}

TEST_P(Kernels, SharingLongKeysAmongThreadsChangesNoBit) {
  const RowBuffer q = random_rows(530, 14, 2), k = random_rows(530, 7), v = random_rows(530, 7);
  for (const int window : {0, 300}) {
    const AttentionShape shape{2, 1, 7, 0.3F, window};
    for (const Mode mode : std::span(kCacheModes).subspan(1)) {
      const RowBuffer whole = attend_in_pieces(*tuned_alone_, shape, q, k, v, mode, {530});
      EXPECT_TRUE(rows_match(whole, attend_in_pieces(*reference_, shape, q, k, v, mode, {530}), tolerance_of(mode)));
      EXPECT_TRUE(
          rows_match(attend_in_pieces(*tuned_, shape, q, k, v, mode, {255, 256, 257, 510, 514, 529, 530}), whole, 0));
    }
  }
}

TEST_P(Kernels, EqualSharesOfEqualValuesDoNotOverflow) {
  RowBuffer ones(256, 64);
  fill_rows(ones, 1);
  EXPECT_TRUE(
      rows_match(attend_in_pieces(*tuned_, {1, 1, 64, 1}, ones, ones, ones, {Activations::kInt8}, {256}), ones, 5e-4F));
}

TEST_P(Kernels, ConvolutionMatchesHoweverTheSequenceIsCut) {
  const RowBuffer x = random_rows(12, 37), taps = random_rows(4, 37);
  const auto run = [&](Backend& backend, std::initializer_list<int64_t> lengths) {
    RowBuffer out(12, 37), tail(3, 37);
    std::vector<ConvolutionSlice> slices;
    for (const int64_t length : lengths) slices.push_back({tail[0], length});
    backend.convolve(taps, slices, x, out);
    return out;
  };
  EXPECT_TRUE(rows_match(run(*tuned_alone_, {12}), run(*reference_, {12}), 1e-6F));
  EXPECT_TRUE(rows_match(run(*tuned_, {1, 2, 0, 5, 4}), run(*tuned_alone_, {12}), 0));
}

TEST_P(Kernels, ACacheKeepsOnlyTheBlocksInItsWindow) {
  const RowBuffer x = random_rows(640, 16);
  RowBuffer out(640, 16);
  const auto bytes_with = [&](int window) {
    KvCache cache;
    const AttentionSlice slice{&cache, 0, 640};
    tuned_->attention({1, 1, 16, 0.25F, window}, {&slice, 1}, x, x, x, out, {});
    return cache.bytes();
  };
  EXPECT_EQ(bytes_with(100), bytes_with(0) / 5);
}

TEST_P(Kernels, CopiesOfACacheContinueApartInOneBatch) {
  const AttentionShape shape{2, 1, 16, 0.25F};
  const RowBuffer q = random_rows(12, 32), k = random_rows(12, 16), v = random_rows(12, 16);
  RowBuffer out(12, 32);
  KvCache original;
  const auto run = [&](std::initializer_list<AttentionSlice> slices, int64_t first, int64_t count) {
    tuned_->attention(shape, {slices.begin(), slices.size()}, q.view().slice_rows(first, count),
                      k.view().slice_rows(first, count), v.view().slice_rows(first, count),
                      out.view().slice_rows(first, count), {});
  };
  run({{&original, 0, 5}}, 0, 5);
  KvCache copy = original;
  run({{&original, 5, 3}, {&copy, 5, 4}}, 5, 7);
  const RowBuffer expected = attend_in_pieces(*tuned_, shape, q, k, v, {}, {8});
  EXPECT_TRUE(rows_match(out.view().slice_rows(0, 8), expected.view().slice_rows(0, 8), 0));
}

TEST_P(Kernels, AStateSpaceMatchesHoweverItIsCutAndDraftsLeaveNoTrace) {
  for (StateSpace space : {StateSpace{6, 83, 17, 2, 0.1F, 2}, StateSpace{2, 64, 32, 1, 0, 1e9F}}) {
    const RowBuffer xbc = random_rows(20, space.channels()), dt = random_rows(20, space.heads, 12);
    const RowBuffer small = random_rows(3, space.heads);
    space.a_log = small.view().row(0);
    space.dt_bias = small.view().row(1);
    space.skip = small.view().row(2);
    // Each piece is run with the rows after it, up to three, as drafts.
    const auto run = [&](Backend& backend, std::initializer_list<int64_t> ends) {
      RowBuffer out(20, space.width()), state(space.width(), space.state_dim);
      for (int64_t first = 0; const int64_t end : ends) {
        const int64_t drafts = std::min<int64_t>(3, 20 - end);
        const ScanSlice slice{state[0], end - first + drafts, drafts};
        const auto piece = [&](auto rows) { return rows.slice_rows(first, slice.length); };
        backend.scan(space, {&slice, 1}, piece(xbc.view()), piece(dt.view()), piece(out.view()));
        first = end;
      }
      return out;
    };
    const RowBuffer whole = run(*tuned_alone_, {20});
    EXPECT_TRUE(rows_match(whole, run(*reference_, {7, 20}), 1e-5F));
    EXPECT_TRUE(rows_match(run(*tuned_, {1, 2, 9, 19, 20}), whole, 0));
  }
}

struct DeltaCase {
  DeltaNet net;
  RowBuffer qkv, z, a, b;

  // Two sequences: rows from 3 on in pieces that end at `ends`, and rows 0 to 2 in one batch with the first piece.
  RowBuffer run(Backend& backend, std::initializer_list<int64_t> ends) const {
    RowBuffer out(z.rows(), z.cols()), inputs(qkv.view());
    RowBuffer tails(2, (net.conv_width - 1) * net.channels()), states(2, z.cols() * net.key_dim);
    int64_t first = 0;
    for (const int64_t end : ends) {
      std::vector<DeltaSlice> slices;
      if (first == 0) slices.push_back({tails[0], states[0], 3});
      slices.push_back({tails[1], states[1], end - (first == 0 ? 3 : first)});
      const auto piece = [&](auto rows) { return rows.slice_rows(first, end - first); };
      backend.delta_net(net, slices, {piece(inputs.view()), piece(z.view()), piece(a.view()), piece(b.view())},
                        piece(out.view()));
      first = end;
    }
    return out;
  }
};

TEST_P(Kernels, DeltaNetMatchesHoweverTheSequenceIsCut) {
  for (DeltaNet net : {DeltaNet{2, 4, 18, 83, 4, 1e-6F}, DeltaNet{1, 3, 32, 16, 2, 1e-6F}}) {
    const RowBuffer conv = random_rows(1, net.conv_width * net.channels()), gates = random_rows(2, net.value_heads);
    const RowBuffer gain = random_rows(1, net.value_dim);
    net.conv = conv.view().row(0);
    net.a_log = gates.view().row(0);
    net.dt_bias = gates.view().row(1);
    net.norm_gain = gain.view().row(0);
    net.sigmoid_gate = net.key_heads == 1;
    const DeltaCase test{net, random_rows(72, net.channels()),
                         random_rows(72, int64_t{net.value_heads} * net.value_dim),
                         random_rows(72, net.value_heads, 12), random_rows(72, net.value_heads, 3)};
    const RowBuffer whole = test.run(*tuned_alone_, {72});
    EXPECT_TRUE(rows_match(whole, test.run(*reference_, {72}), 1e-4F));
    EXPECT_TRUE(rows_match(test.run(*tuned_, {4, 5, 7, 40, 72}), whole, 0));
  }
}

}  // namespace
}  // namespace bitsmith::testing
