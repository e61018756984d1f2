#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "thread_ranks.h"

namespace bitsmith {

namespace {

using ::testing::ElementsAreArray;

// Of any length, from none to more than one transfer.
std::vector<uint8_t> item_bytes(int64_t item, int seed) {
  std::minstd_rand random(1000 * seed + item + 1);
  std::vector<uint8_t> bytes(item == 4 && seed == 0 ? 5'000'000 : random() % 3 * (random() % 500),
                             static_cast<uint8_t>(item));
  for (size_t i = 0; i < bytes.size(); i += 1 + i / 100) bytes[i] = static_cast<uint8_t>(random());
  return bytes;
}

TEST(Team, EachItemIsMadeOnceAndReachesEveryRank) {
  for (int seed = 0; seed < 12; ++seed) {
    const int64_t items = (7 + 5 * seed) % 11;
    std::atomic<int64_t> made = 0;
    ThreadRanks(1 + (seed + 2) % 4).run([&](Team& team) {
      std::vector<std::vector<uint8_t>> results(items);
      const auto make = [&](int64_t item) {
        EXPECT_EQ(team.size(), 1);
        results[item] = item_bytes(item, seed);
        ++made;
      };
      team.share(items, make, [&](int64_t item, Parcel& parcel) { parcel.list(results[item]); });
      for (int64_t item = 0; item < items; ++item) EXPECT_TRUE(results[item] == item_bytes(item, seed)) << item;
    });
    EXPECT_EQ(made, items);
  }
}

TEST(Team, ARelayHandsEveryRankAllItemsInOrder) {
  std::vector<int64_t> all(8);
  std::iota(all.begin(), all.end(), 0);
  ThreadRanks(3).run([&](Team& team) {
    std::vector<uint8_t> buffer;
    std::vector<int64_t> taken;
    const auto take = [&](int64_t item) {
      EXPECT_THAT(team.gather(team.rank()), ElementsAreArray({0, 1, 2}));
      if (buffer == item_bytes(item, 1)) taken.push_back(item);
    };
    team.relay(
        8, [&](int64_t item) { buffer = item_bytes(item, 1); }, [&](Parcel& parcel) { parcel.list(buffer); }, take);
    EXPECT_EQ(taken, all);
  });
}

TEST(Team, RanksThatTakeOtherStepsFail) {
  const auto stray = [](Team& team) { team.exchange(2 + team.rank(), [](int64_t, Parcel&) {}); };
  EXPECT_THAT([&] { ThreadRanks(2).run(stray); }, ::testing::ThrowsMessage<Error>(::testing::HasSubstr("out of step")));
}

}  // namespace

}  // namespace bitsmith
