#include "format/torch_pickle.h"

#include <gmock/gmock.h>

#include <random>

#include "support/errors.h"

namespace bitsmith {
namespace {

using namespace std::string_literals;
using ::testing::HasSubstr;

std::string pickled_text(const std::string& text) { return "X"s + static_cast<char>(text.size()) + "\0\0\0"s + text; }

// {"w": a 2 x 3 view with strides 1 and 2, from value 5 of storage "0"}
std::string state_dict(const std::string& function = "torch._utils\n_rebuild_tensor_v2") {
  const std::string storage =
      "(" + pickled_text("storage") + "ctorch\nBFloat16Storage\n" + pickled_text("0") + pickled_text("cpu") + "K\x0BtQ";
  return "\x80\x02}" + pickled_text("w") + "c" + function + "\n(" + storage + "K\x05K\x02K\x03\x86K\x01K\x02\x86\x89" +
         "ccollections\nOrderedDict\n)RtRs.";
}

TEST(TorchPickle, ReadsAView) {
  const std::vector<PickledTensor> tensors = parse_torch_pickle(state_dict(), "a.bin");
  ASSERT_EQ(tensors.size(), 1);
  EXPECT_EQ(tensors[0].name, "w");
  EXPECT_EQ(tensors[0].type, DType::kBf16);
  EXPECT_EQ(tensors[0].shape, (Shape{2, 3}));
  EXPECT_EQ(tensors[0].strides, (Shape{1, 2}));
  EXPECT_EQ(tensors[0].offset, 5);
}

TEST(TorchPickle, NamesAFunctionThatItDoesNotKnow) {
  EXPECT_THAT(testing::error_of([] { parse_torch_pickle(state_dict("os\nsystem"), "a.bin"); }), HasSubstr("os.system"));
}

TEST(TorchPickle, ACutOneIsRefusedAndAChangedOneGivesSoundTensorsOrAnError) {
  const std::string whole = state_dict();
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(parse_torch_pickle(whole.substr(0, size), "a.bin"), Error) << size;
  }
  std::mt19937 random(2);
  for (int trial = 0; trial < 5000; ++trial) {
    std::string changed = whole;
    for (int i = 0; i <= trial % 3; ++i) changed[random() % changed.size()] = static_cast<char>(random());
    try {
      for (const PickledTensor& tensor : parse_torch_pickle(changed, "a.bin")) {
        EXPECT_EQ(tensor.strides.size(), tensor.shape.size());
        EXPECT_GE(tensor.offset, 0);
        EXPECT_GE(tensor.elements(), 0);
      }
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("a.bin"));
    }
  }
}

}  // namespace
}  // namespace bitsmith
