#include <cstring>

#include <sys/stat.h>

#include "tests/checkpoint/suite.hpp"

namespace muon::test {
namespace {

// A checkpoint of version 1, and a job on other ranks that holds version 0.
class Damage : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(Job(small_model(2), folder.path(), 1).save(), kOk);
    last_file = folder.names(".safetensors").at(1);
  }

  testing::AssertionResult refused(muon_status status, const std::string& part) {
    const Outcome outcome = job.load();
    if (!job.holds(0)) return testing::AssertionFailure() << "the state changed";
    return failed_with(outcome, status, part);
  }

  // Edits the manifest as a writer would, with a checksum to match.
  void edit_manifest(const std::string& from, const std::string& to) {
    std::string rest = original_manifest();
    rest.erase(0, rest.find('\n') + 1);
    rest.replace(rest.find(from), from.size(), to);
    folder.write(
        kManifestName,
        R"({"checksum": ")" + checkpoint::to_hex(checkpoint::checksum(rest)) + "\",\n" + rest);
  }

  const std::string& original_manifest() {
    if (manifest.empty()) manifest = folder.read(kManifestName);
    return manifest;
  }

  Scratch folder;
  std::string last_file;
  std::string manifest;
  Job job{small_model(3), folder.path(), 0};
};

TEST_F(Damage, AFlippedBitAnywhereIsFound) {
  for (const std::string& name : {std::string(kManifestName), last_file}) {
    const std::string original = folder.read(name);
    for (size_t at = 0; at < original.size(); ++at) {
      std::string damaged = original;
      damaged[at] = static_cast<char>(damaged[at] ^ (1U << (at % 8)));
      folder.write(name, damaged);
      ASSERT_TRUE(refused(MUON_ERROR_CORRUPT, name)) << "byte " << at;
    }
    folder.write(name, original);
  }
  ASSERT_EQ(job.load(), kOk);
  EXPECT_TRUE(job.holds(1));
}

TEST_F(Damage, AFileOfAnyOtherLengthIsFound) {
  for (const std::string& name : {std::string(kManifestName), last_file}) {
    const std::string original = folder.read(name);
    for (size_t length = 0; length <= original.size() + 1; ++length) {
      if (length == original.size()) continue;
      folder.write(name, (original + " ").substr(0, length));
      ASSERT_TRUE(refused(MUON_ERROR_CORRUPT, name)) << length << " bytes";
    }
    folder.write(name, original);
  }
}

TEST_F(Damage, AFailedReadAtAnyPointChangesNoRank) {
  int failures = 0;
  for (int at = 0;; ++at) {
    Job fresh(small_model(3), folder.path(), 0);
    const Faults faults(Fault::kOnce, at);
    const Outcome outcome = fresh.load();
    if (at >= std::ssize(Faults::calls())) break;
    EXPECT_TRUE(fresh.holds(outcome == kOk ? 1 : 0));
    EXPECT_EQ(outcome.status, Faults::calls()[at].name == "close" ? MUON_OK : MUON_ERROR_IO);
    failures += outcome == kOk ? 0 : 1;
  }
  EXPECT_GT(failures, 20);
}

TEST_F(Damage, AFileOrDataFromAnotherSaveIsFound) {
  const Scratch other;
  ASSERT_EQ(Job(small_model(2), other.path(), 2).save(), kOk);
  const std::string own = folder.read(last_file);
  const std::string foreign = other.read(other.names(".safetensors").at(1));
  folder.write(last_file, foreign);
  EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, "header's checksum"));
  const size_t header_end = own.find("]}}") + 3;
  folder.write(last_file, own.substr(0, header_end) + foreign.substr(header_end));
  EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, "the data is damaged"));
}

TEST_F(Damage, MissingFilesAreNamed) {
  std::filesystem::remove(folder / last_file);
  EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, last_file + ": the file is missing"));
  std::filesystem::remove(folder / kManifestName);
  EXPECT_TRUE(refused(MUON_ERROR_IO, "no save has finished here"));
  std::filesystem::remove_all(folder.path());
  EXPECT_TRUE(refused(MUON_ERROR_IO, "No such file or directory"));
}

TEST_F(Damage, LinksAndPipesAreNotOpened) {
  const Scratch outside;
  for (const std::string& name : {last_file, std::string(kManifestName)}) {
    std::filesystem::rename(folder / name, outside / name);
    std::filesystem::create_symlink(outside / name, folder / name);
    EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, name + ": it is a symbolic link"));
    std::filesystem::remove(folder / name);
    ASSERT_EQ(::mkfifo((folder / name).c_str(), 0600), 0);
    EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, name + ": it is not a regular file"));
  }
}

TEST_F(Damage, NoNameReachesOutsideTheFolder) {
  const Scratch outside;
  std::filesystem::copy(folder / last_file, outside / last_file);
  for (const std::string& name :
       {outside / last_file, "../" + last_file, last_file + "/..", last_file + "\\u0000"}) {
    edit_manifest(last_file, name);
    EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, "is not the name of one of this checkpoint's files"));
  }
}

TEST_F(Damage, ANewerFormatAsksForAnUpgrade) {
  edit_manifest("\"version\": 1,\n \"id\"", R"("version": 2, "no_id")");
  EXPECT_TRUE(refused(MUON_ERROR_UNAVAILABLE, "version 2, which is newer than this library's 1"));
}

TEST_F(Damage, ANewerTypeAsksForAnUpgrade) {
  std::string file = folder.read(last_file);
  int64_t length = 0;
  std::memcpy(&length, file.data(), sizeof length);
  const auto header_checksum = [&] {
    return checkpoint::to_hex(checkpoint::checksum(file.substr(sizeof length, length)));
  };
  const std::string before = header_checksum();
  file.replace(file.find("F32"), 3, "X32");
  folder.write(last_file, file);
  edit_manifest(before, header_checksum());
  EXPECT_TRUE(refused(MUON_ERROR_UNAVAILABLE, R"("X32" needs a newer libmuon)"));
}

TEST_F(Damage, UnknownKeysAndRolesArePassedOver) {
  edit_manifest(R"("roles": [)", R"("later": {"a": [1.5e3, null]}, "roles": ["later", )");
  ASSERT_EQ(job.load(), kOk);
  EXPECT_TRUE(job.holds(1));
}

TEST_F(Damage, PiecesMustHoldEachElementOnce) {
  const std::string piece = "[1, [3, 0], [2, 3]]";
  for (const auto& [replacement, message] : std::vector<std::pair<std::string, std::string>>{
           {"[1, [2, 0], [2, 3]]", "overlap, or leave a gap"},
           {"[1, [3, 0], [1, 3]]", "overlap, or leave a gap"},
           {piece + ", " + piece, "overlap, or leave a gap"},
           {"[1, [4, 0], [2, 3]]", "is not inside [5, 3]"},
           {"[1, [3], [2]]", "is not inside [5, 3]"},
           {"[2, [3, 0], [2, 3]]", "from 0 to 1, found 2"},
           {"[0, [3, 0], [2, 3]]", "is missing"}}) {
    edit_manifest(piece, replacement);
    EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, message)) << replacement;
  }
}

TEST_F(Damage, SizesPastTheLimitsAreRefusedBeforeAnyAllocation) {
  edit_manifest("[5, 3]", "[17592186044416, 17592186044416]");
  EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, "over 2^44 elements"));
  std::filesystem::resize_file(folder / kManifestName, checkpoint::kMaxManifestBytes + 1);
  EXPECT_TRUE(refused(MUON_ERROR_CORRUPT, "the limit is 1073741824"));
}

TEST_F(Damage, AnotherModelIsRefusedByName) {
  const auto load = [&](const Entry& entry, const char* algorithm = "muon") {
    Job other({small_model(1)[1], entry}, folder.path(), 0);
    other.requests[0].params[1].algorithm = algorithm;
    const Outcome outcome = other.load();
    EXPECT_TRUE(other.holds(0));
    EXPECT_EQ(outcome.status, MUON_ERROR_INVALID_ARGUMENT);
    return outcome;
  };
  const Holdings whole = replicated({5, 3}, 1);
  EXPECT_TRUE(load({"layers.0.up", {3, 5}, replicated({3, 5}, 1)})
                  .says("layers.0.up: its shape is [3, 5], but it was saved with [5, 3]"));
  EXPECT_TRUE(load({"up", {5, 3}, whole}).says("up: the checkpoint has no parameter of this name"));
  EXPECT_TRUE(load({"layers.0.up", {5, 3}, whole, {"variance"}}).says("without its variance"));
  EXPECT_TRUE(load({"layers.0.up", {5, 3}, whole}, "adamw").says("its state was saved by muon"));
}

}  // namespace
}  // namespace muon::test
