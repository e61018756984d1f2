#include "hub/hub.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <future>
#include <map>
#include <optional>

#include "base/interrupt.h"
#include "base/sha256.h"
#include "format/shard_set.h"
#include "hub/mock_server.h"
#include "hub/settings.h"
#include "support/errors.h"
#include "support/files.h"

namespace bitsmith::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;

constexpr const char* kName = "org/model";
constexpr const char* kShard = "model.safetensors";
constexpr const char* kShardHeader = R"({"w":{"dtype":"U8","shape":[99900],"data_offsets":[0,99900]}})";
constexpr size_t kShardBytes = 100'000;

std::string make_shard() {
  std::string shard = fmt::format("{}{:<92}", std::string("\x5C\0\0\0\0\0\0\0", 8), kShardHeader);
  while (shard.size() < kShardBytes) shard += static_cast<char>(1 + shard.size() % 251);
  return shard;
}

// A hub with one model, whose files lie on a second server, as on the real one.
class Hub : public ::testing::Test {
 protected:
  using Fault = std::function<std::optional<MockReply>(const MockRequest&)>;

  Hub() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH",
          "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_SYMLINKS"}) {
      unsetenv(name);
    }
    setenv("HF_ENDPOINT", hub_.url().c_str(), 1);
    setenv("HF_HOME", home_.path().c_str(), 1);
    setenv("no_proxy", "127.0.0.1", 1);
  }

  std::string listing() const {
    std::string text = R"([{"type": "directory", "path": "onnx"})";
    for (const auto& [name, contents] : files_) {
      // `git hash-object` gives this for "{}".
      const std::string hash = contents == "{}" ? R"("oid": "9e26dfeeb6e641a33dae4961196235bdb965b21b")"
                                                : fmt::format(R"("lfs": {{"oid": "{}"}})", hash_of(name));
      text += fmt::format(R"(, {{"type": "file", "path": "{}", "size": {}, {}}})", name, contents.size(), hash);
    }
    return text + "]";
  }

  MockReply answer_as_hub(const MockRequest& request) const {
    if (const auto reply = hub_fault_(request)) return *reply;
    const std::string& path = request.path;
    if (path.starts_with("/api/models/org/model/revision/")) return {200, fmt::format(R"({{"sha": "{}"}})", commit_)};
    if (path.starts_with("/api/models/org/model/tree/" + commit_))
      return {200, "[]", "Link: </page2>; rel=\"next\"\r\n"};
    if (path == "/page2") return {200, listing()};
    if (const std::string start = "/org/model/resolve/" + commit_; path.starts_with(start)) {
      return {307, "moved", "Location: /moved" + path.substr(start.size()) + "\r\n"};
    }
    if (path.starts_with("/moved/")) return {302, "", "Location: " + store_.url() + path.substr(6) + "\r\n"};
    return {401, "", "X-Error-Code: RepoNotFound\r\n"};
  }

  MockReply slice(const MockRequest& request) const {
    const std::string& contents = files_.at(request.path.substr(1));
    const size_t first = std::stoul(request.range),
                 last = std::stoul(request.range.substr(request.range.find('-') + 1));
    return {206, contents.substr(first, last + 1 - first),
            fmt::format("Content-Range: bytes {}/{}\r\n", request.range, contents.size())};
  }

  // Answers for the shard only.
  void set_shard_fault(const std::function<MockReply(const MockRequest&)>& fault) {
    store_fault_ = [fault](const MockRequest& request) {
      return request.path.ends_with(kShard) ? std::optional(fault(request)) : std::nullopt;
    };
  }

  std::string hash_of(const std::string& name) const { return Sha256().add(files_.at(name)).finish(); }
  fs::path root() const { return home_ / "hub/models--org--model"; }
  fs::path blob() const { return root() / "blobs" / hash_of(kShard); }
  fs::path partial() const { return blob().string() + ".incomplete"; }
  std::vector<uintmax_t> partial_sizes() const {
    std::vector<uintmax_t> sizes;
    for (const auto& entry : fs::directory_iterator(root() / "blobs")) {
      if (entry.path().has_extension()) sizes.push_back(entry.file_size());
    }
    return sizes;
  }
  void expect_whole_shard() const { EXPECT_TRUE(read_file(resolve_model(kName) / kShard, 1e6) == files_.at(kShard)); }
  static std::string error_for(const std::string& name, const std::string& revision = "main") {
    return error_of([&] { resolve_model(name, {revision}); });
  }

  TempFolder home_;
  std::string commit_ = std::string(40, 'a');
  std::map<std::string, std::string> files_{{"config.json", "{}"}, {kShard, make_shard()}};
  Fault hub_fault_ = [](const MockRequest&) { return std::nullopt; };
  Fault store_fault_ = hub_fault_;
  MockServer store_{[this](const MockRequest& request) { return store_fault_(request).value_or(slice(request)); }};
  MockServer hub_{[this](const MockRequest& request) { return answer_as_hub(request); }};
};

TEST_F(Hub, AFolderWinsAndAMistypedPathIsNotLookedUp) {
  EXPECT_EQ(resolve_model(home_.path().string()), home_.path());
  write_file(home_ / "config.json", "{}");
  EXPECT_THAT(error_for(home_ / "config.json"), HasSubstr("is a file; give the model's folder"));
  for (const char* path : {"", "modle", "./modle", "../modle", "/no/such", "a/b/c", "a/b c"}) {
    EXPECT_THAT(error_for(path), HasSubstr(fmt::format("cannot open the folder '{}'", path)));
  }
  EXPECT_THAT(error_for(kName, "../main"), HasSubstr("is not a revision"));
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(Hub, FillsTheSharedCacheOnce) {
  EXPECT_EQ(resolve_model(kName, {"refs/pr/1"}), root() / "snapshots" / commit_);
  EXPECT_THAT(hub_.take_requests("/revision/refs%2Fpr%2F1"), SizeIs(1));
  EXPECT_EQ(read_file(root() / "refs/refs/pr/1", 100), commit_);
  EXPECT_EQ(fs::read_symlink(root() / "snapshots" / commit_ / kShard), "../../blobs/" + hash_of(kShard));
  EXPECT_THAT(store_.take_requests(), SizeIs(2));

  commit_ = std::string(40, 'b');
  expect_whole_shard();
  EXPECT_THAT(store_.take_requests(), IsEmpty());
}

TEST_F(Hub, TakesOnlyWhatTheModelNeeds) {
  for (const char* name : {"layers-0.safetensors", "consolidated.safetensors", "pytorch_model.bin", "modeling.py",
                           "onnx/config.json", "../outside.json", "tokenizer.json", "LICENSE"}) {
    files_[name] = name;
  }
  files_["model.safetensors.index.json"] = R"({"weight_map": {"w": "layers-0.safetensors"}})";
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(resolve_model(kName))) names.push_back(entry.path().filename());
  EXPECT_THAT(names, ::testing::UnorderedElementsAre("config.json", "tokenizer.json", "LICENSE", "layers-0.safetensors",
                                                     "model.safetensors.index.json"));
  EXPECT_THAT(store_.take_requests(), SizeIs(5));
}

TEST_F(Hub, AStaleIndexFallsBackToTheUsualNames) {
  files_["model.safetensors.index.json"] = R"({"weight_map": {"w": "gone.safetensors"}})";
  files_["consolidated.safetensors"] = "a second copy";
  expect_whole_shard();
  EXPECT_THAT(store_.take_requests("consolidated"), IsEmpty());
}

TEST_F(Hub, RefusesARepositoryWithoutWeights) {
  files_.erase(kShard);
  EXPECT_THAT(error_for(kName), HasSubstr("org/model lacks config.json, or weights as .safetensors"));
  EXPECT_THAT(store_.take_requests(), IsEmpty());
}

TEST_F(Hub, TakesPyTorchFilesOnlyWhereThereAreNoSafetensors) {
  files_["pytorch_model.bin"] = files_["training_args.bin"] = "a zip";
  expect_whole_shard();
  EXPECT_THAT(store_.take_requests(".bin"), IsEmpty());
  files_.erase(kShard);
  commit_ = std::string(40, 'b');
  EXPECT_EQ(read_file(resolve_model(kName) / "pytorch_model.bin", 100), "a zip");
  EXPECT_THAT(store_.take_requests("training_args"), IsEmpty());
}

TEST_F(Hub, APyTorchFilesTensorsAreListedWithoutDownloadingIt) {
  files_.erase(kShard);
  files_["pytorch_model.bin"] = read_file(test_data("three_tensors.bin"), 10'000);
  const ModelHeaders headers(kName);
  const ShardSet shards(headers.folder());
  ASSERT_NE(shards.find("b"), nullptr);
  EXPECT_EQ(shards.find("b")->shape, (Shape{3, 2}));
  EXPECT_EQ(headers.download_bytes(), std::ssize(files_["pytorch_model.bin"]));
  EXPECT_FALSE(fs::exists(root() / "blobs" / hash_of("pytorch_model.bin")));
}

TEST_F(Hub, LicencesTemplatesAndAnAdaptersConfigComeToo) {
  const std::vector<std::string> wanted = {"use_policy.md", "Licence.txt", "NOTICE.md", "adapter_config.json",
                                           "additional_chat_templates/tool_use.jinja"};
  for (const std::string& name : wanted) files_[name] = name;
  files_["licenses.csv"] = files_["additional_chat_templates/../../x.jinja"] = "unwanted";
  const ModelHeaders headers(kName);
  for (const fs::path& folder : {headers.folder(), resolve_model(kName)}) {
    for (const std::string& name : wanted) EXPECT_EQ(read_file(folder / name, 100), name);
  }
  EXPECT_FALSE(fs::exists(root() / "blobs" / hash_of("licenses.csv")));
}

TEST_F(Hub, AnAdapterIsNamedAsOne) {
  files_ = {{"adapter_config.json", "{}"}, {"adapter_model.safetensors", "lora"}};
  EXPECT_THAT(error_for(kName), HasSubstr("org/model is an adapter"));
  files_["config.json"] = "{}";
  EXPECT_THAT(error_for(kName), HasSubstr("org/model is an adapter"));
}

TEST_F(Hub, TheTokenCanBeWithheld) {
  setenv("HF_TOKEN", "hf_variable", 1);
  setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true", 1);
  expect_whole_shard();
  EXPECT_THAT(hub_.take_requests(), AllOf(SizeIs(7), Each(::testing::Field(&MockRequest::authorization, ""))));
  EXPECT_THAT(error_for("org/private"), HasSubstr("unset HF_HUB_DISABLE_IMPLICIT_TOKEN"));
}

TEST_F(Hub, VariablesInPathsAreExpanded) {
  setenv("BITSMITH_DISK", "/disk", 1);
  setenv("HF_HOME", "$BITSMITH_DISK/a${BITSMITH_DISK}b/$BITSMITH_UNSET/$", 1);
  EXPECT_EQ(read_hub_settings().cache, "/disk/a/diskb/$BITSMITH_UNSET/$/hub");
}

TEST_F(Hub, LinksCanBeTurnedOff) {
  const fs::path linked = resolve_model(kName) / kShard;
  setenv("HF_HUB_DISABLE_SYMLINKS", "1", 1);
  commit_ = std::string(40, 'b');
  files_["LICENSE"] = "new";
  for (const auto& entry : fs::directory_iterator(resolve_model(kName))) EXPECT_FALSE(entry.is_symlink());
  expect_whole_shard();
  EXPECT_TRUE(fs::exists(linked));
}

TEST_F(Hub, FollowsAnUnquotedLinkToTheNextPage) {
  hub_fault_ = [](const MockRequest& request) {
    const MockReply first{200, "[]", "Link: </page0>; rel=prev, </page2>;rel=next\r\n"};
    return request.path.find("/tree/") != std::string::npos ? std::optional(first) : std::nullopt;
  };
  expect_whole_shard();
}

TEST_F(Hub, ARefusalByTheStorageHostIsRetriedAndIsNoGate) {
  int refusals = 4;
  set_shard_fault([&](const MockRequest& request) {
    return refusals-- > 0 ? MockReply{403, "expired", "Retry-After: 0\r\n"} : slice(request);
  });
  EXPECT_THAT(error_for(kName), AllOf(HasSubstr("storage host"), Not(HasSubstr("gated"))));
  expect_whole_shard();
}

TEST_F(Hub, AWarmCacheDoesNotWaitForABusyHub) {
  const fs::path snapshot = resolve_model(kName);
  commit_ = std::string(40, 'b');
  files_[kShard].back() ^= 1;
  for (const int status : {429, 500, 503}) {
    for (const char* busy : {"/api/", "/org/"}) {
      hub_.take_requests();
      hub_fault_ = [&](const MockRequest& request) {
        return request.path.starts_with(busy) ? std::optional(MockReply{status, "", "Retry-After: 0\r\n"})
                                              : std::nullopt;
      };
      EXPECT_EQ(resolve_model(kName), snapshot);
      EXPECT_THAT(hub_.take_requests(busy == std::string("/api/") ? "/revision/" : "/resolve/"), SizeIs(1));
    }
  }
}

TEST_F(Hub, APartOfAModelServesOnlyTheTokenizerOffline) {
  files_["tokenizer.json"] = "tokens";
  files_["second.safetensors"] = "more";
  files_["model.safetensors.index.json"] = R"({"weight_map": {"v": "model.safetensors", "w": "second.safetensors"}})";
  const fs::path snapshot = resolve_tokenizer(kName);
  EXPECT_THAT(store_.take_requests("second"), IsEmpty());
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(resolve_tokenizer(kName), snapshot);
  write_file(snapshot / kShard, files_[kShard]);
  EXPECT_THAT(error_for(kName), HasSubstr("unset HF_HUB_OFFLINE"));
}

TEST_F(Hub, AWriterThatNoLockHoldsBackCannotDamageTheFile) {
  std::optional<File> other;
  set_shard_fault([&](const MockRequest& request) {
    other.emplace(partial(), File::Open::kUpdate);
    return slice(request);
  });
  resolve_model(kName);
  other->write_at(0, "damage", 6);
  expect_whole_shard();
}

TEST_F(Hub, TheTokenGoesToTheHubAlone) {
  write_file(home_ / "token", "\xEF\xBB\xBFhf_saved\r\n");
  expect_whole_shard();
  const auto to_hub = hub_.take_requests(), to_store = store_.take_requests();
  EXPECT_THAT(to_hub, AllOf(SizeIs(7), Each(::testing::Field(&MockRequest::authorization, "Bearer hf_saved"))));
  EXPECT_THAT(to_store, AllOf(SizeIs(2), Each(::testing::Field(&MockRequest::authorization, ""))));

  setenv("HF_TOKEN", "hf_variable", 1);
  EXPECT_EQ(read_hub_settings().token, "hf_variable");
  setenv("HF_TOKEN", "hf_one\nhf_two", 1);
  EXPECT_THAT(error_for(kName), AllOf(HasSubstr("HF_TOKEN holds"), Not(HasSubstr("hf_one"))));
}

TEST_F(Hub, TheNextRunResumesACutDownload) {
  set_shard_fault([&](const MockRequest& request) {
    if (!request.range.starts_with("0-")) return MockReply{503, "busy", "Retry-After: 0\r\n"};
    MockReply reply = slice(request);
    reply.cut_after = 40'000;
    return reply;
  });
  EXPECT_THAT(error_for(kName), AllOf(HasSubstr(kShard), HasSubstr("HTTP 503"), HasSubstr("resume")));
  EXPECT_THAT(partial_sizes(), ::testing::ElementsAre(40'000U));
  EXPECT_FALSE(fs::exists(blob()) || fs::exists(root() / "refs/main"));
  EXPECT_THAT(store_.take_requests(kShard), SizeIs(7));

  set_shard_fault([&](const MockRequest& request) { return slice(request); });
  expect_whole_shard();
  EXPECT_THAT(store_.take_requests(), ElementsAre(::testing::Field(&MockRequest::range, "40000-99999")));
}

TEST_F(Hub, AConnectionThatKeepsBreakingStillFinishes) {
  set_shard_fault([&](const MockRequest& request) {
    MockReply reply = slice(request);
    reply.cut_after = 9'001;
    return reply;
  });
  expect_whole_shard();
}

TEST_F(Hub, ResumesFromAServerThatIgnoresRanges) {
  fs::create_directories(root() / "blobs");
  write_file(partial(), files_[kShard].substr(0, 12'345));
  set_shard_fault([&](const MockRequest&) { return MockReply{200, files_[kShard]}; });
  expect_whole_shard();
  EXPECT_THAT(store_.take_requests(kShard), SizeIs(1));
}

TEST_F(Hub, AWrongChecksumIsNeverKept) {
  for (const std::string name : {"config.json", kShard}) {
    store_fault_ = [&](const MockRequest& request) {
      MockReply reply = slice(request);
      if (request.path.ends_with(name)) reply.body.back() ^= 1;
      return reply;
    };
    EXPECT_THAT(error_for(kName), AllOf(HasSubstr(name), HasSubstr("wrong checksum")));
    EXPECT_FALSE(fs::exists(root() / "snapshots" / commit_ / name) || fs::exists(blob()));
    EXPECT_THAT(partial_sizes(), IsEmpty());
  }
}

TEST_F(Hub, ADamagedPartialFileIsFetchedAgain) {
  fs::create_directories(root() / "blobs");
  write_file(partial(), "not the start of the shard");
  expect_whole_shard();
}

TEST_F(Hub, AGateIsNamedAndTheNetworkIsNotBlamed) {
  for (const MockReply& refusal : {MockReply{401, "", "X-Error-Code: GatedRepo\r\n"}, MockReply{403}, MockReply{401}}) {
    hub_fault_ = [&](const MockRequest& request) {
      return request.path.starts_with("/org/") ? std::optional(refusal) : std::nullopt;
    };
    EXPECT_THAT(error_for(kName), AllOf(HasSubstr(kName), HasSubstr("gated"), HasSubstr("licence"),
                                        HasSubstr("HF_TOKEN"), Not(HasSubstr("connection"))));
  }
}

TEST_F(Hub, NamesWhatIsMissing) {
  EXPECT_THAT(error_for("org/typo"), HasSubstr("org/typo is neither a folder nor a model"));
  hub_fault_ = [](const MockRequest&) { return MockReply{404, "", "X-Error-Code: RevisionNotFound\r\n"}; };
  EXPECT_THAT(error_for(kName, "v9"), HasSubstr("org/model has no revision v9"));
}

TEST_F(Hub, RefusesAnswersThatAreNotAHubs) {
  for (const char* body : {"<html>Sign in to this network</html>", "[]", R"({"sha": 7})", R"({"sha": "../x"})"}) {
    hub_fault_ = [&](const MockRequest&) { return MockReply{200, body}; };
    EXPECT_THAT(error_for(kName), HasSubstr("is not a hub's answer"));
  }
  hub_fault_ = [](const MockRequest&) { return MockReply{302, "", "Location: /again\r\n"}; };
  EXPECT_THAT(error_for(kName), HasSubstr("redirects more than 10 times"));
}

TEST_F(Hub, WaitsOutARateLimit) {
  int refusals = 0;
  hub_fault_ = [&](const MockRequest&) {
    return ++refusals <= 3 ? std::optional(MockReply{429, "", "RateLimit: \"api\";r=0;t=0\r\n"}) : std::nullopt;
  };
  expect_whole_shard();
}

TEST_F(Hub, WorksFromTheCacheWithoutTheHub) {
  setenv("HF_HUB_OFFLINE", "Yes", 1);
  EXPECT_THAT(error_for(kName), HasSubstr("unset HF_HUB_OFFLINE"));
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
  unsetenv("HF_HUB_OFFLINE");
  const fs::path snapshot = resolve_model(kName);

  hub_.take_requests();
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(resolve_model(kName), snapshot);
  EXPECT_EQ(resolve_model(kName, {commit_}), snapshot);
  EXPECT_THAT(hub_.take_requests(), IsEmpty());

  unsetenv("HF_HUB_OFFLINE");
  hub_.hang_up();
  EXPECT_EQ(resolve_model(kName), snapshot);
  EXPECT_THAT(error_for("org/other"), HasSubstr("cannot be reached"));
}

TEST_F(Hub, TwoRunsAtOnceDownloadEachFileOnce) {
  auto other = std::async(std::launch::async, [&] { expect_whole_shard(); });
  expect_whole_shard();
  other.get();
  EXPECT_THAT(store_.take_requests(), SizeIs(2));
}

TEST_F(Hub, AnInterruptEndsTheWaitForAnotherProgram) {
  const fs::path locks = home_ / "hub/.locks/models--org--model";
  fs::create_directories(locks);
  const File lock(locks / (hash_of(kShard) + ".lock"), File::Open::kUpdate);
  lock.lock(true);
  const InterruptScope scope([&] { return fs::exists(root() / "snapshots" / commit_ / "config.json"); });
  EXPECT_THROW(resolve_model(kName), Error);
  EXPECT_THAT(store_.take_requests(kShard), IsEmpty());
}

TEST_F(Hub, RefusesADownloadThatCannotFit) {
  const auto free_bytes = fs::space(home_.path()).available;
  std::string entries =
      R"([{"type": "file", "path": "config.json", "size": 2, "lfs": {"oid": ")" + hash_of("config.json") + "\"}}";
  for (uintmax_t part = 0; part <= free_bytes / 500'000'000'000; ++part) {
    entries += fmt::format(R"(, {{"type": "file", "path": "model-{}.safetensors", "size": 1000000000000, )"
                           R"("lfs": {{"oid": "{:064x}"}}}})",
                           part, part);
  }
  hub_fault_ = [&](const MockRequest& request) {
    return request.path == "/page2" ? std::optional(MockReply{200, entries + "]"}) : std::nullopt;
  };
  EXPECT_THAT(error_for(kName), HasSubstr("make room, or set HF_HOME"));
}

TEST_F(Hub, HeadersComeWithoutTheWeights) {
  fs::path folder;
  {
    const ModelHeaders headers(kName);
    folder = headers.folder();
    EXPECT_EQ(headers.download_bytes(), static_cast<int64_t>(kShardBytes));
    EXPECT_EQ(read_file(folder / "config.json", 100), "{}");
    EXPECT_TRUE(read_file(folder / kShard, 1e6) == files_[kShard].substr(0, 100) + std::string(99'900, '\0'));
    EXPECT_EQ(store_.take_requests(kShard).back().range, "8-99");
  }
  EXPECT_FALSE(fs::exists(folder) || fs::exists(blob()) || fs::exists(root() / "refs/main"));

  expect_whole_shard();
  EXPECT_EQ(ModelHeaders(kName).download_bytes(), 0);
  EXPECT_EQ(ModelHeaders(home_.path().string()).folder(), home_.path());
  EXPECT_TRUE(fs::exists(blob()));
}

}  // namespace
}  // namespace bitsmith::testing
