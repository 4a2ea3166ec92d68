#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "tests/checkpoint/suite.hpp"

namespace muon::test {
namespace {

std::vector<SystemCall> calls_of_save(int ranks, const std::string& path) {
  Job job(small_model(ranks), path, 2);
  const Faults watch;
  EXPECT_EQ(job.save(), kOk);
  return Faults::calls();
}

// Of a save that replaces a checkpoint of the same size.
int count_calls(int ranks) {
  const Scratch folder;
  calls_of_save(ranks, folder.path());
  return static_cast<int>(calls_of_save(ranks, folder.path()).size());
}

// Whether the child died, which it does unless the save makes fewer calls than that.
bool save_and_kill(int ranks, const std::string& path, int version, int at) {
  const pid_t child = ::fork();
  if (child == 0) {
    Job job(small_model(ranks), path, version);
    const Faults faults(Fault::kKill, at);
    job.save();
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
}

void fail_each_call(Fault fault, int ranks) {
  std::set<std::string> failed_calls;
  for (int at = 0, count = count_calls(ranks); at < count; ++at) {
    SCOPED_TRACE(at);
    const Scratch folder;
    ASSERT_EQ(Job(small_model(ranks), folder.path(), 1).save(), kOk);
    Job job(small_model(ranks), folder.path(), 2);
    Outcome outcome;
    {
      const Faults faults(fault, at);
      outcome = job.save();
      if (outcome != kOk) failed_calls.insert(Faults::calls().at(at).name);
    }
    const bool replaced = outcome == kOk || outcome.says("the new checkpoint is in place");
    EXPECT_EQ(saved_version(folder.path()), replaced ? 2 : 1) << outcome.message;
    if (outcome != kOk) {
      const char* reason = fault == Fault::kOnce ? "Input/output error" : "No space left";
      EXPECT_TRUE(failed_with(outcome, MUON_ERROR_IO, reason));
    }
    if (!replaced && fault == Fault::kOnce) {
      EXPECT_EQ(std::ssize(folder.names()), ranks + 1) << "the failed save left files";
    }
    ASSERT_EQ(job.save(), kOk);
    EXPECT_EQ(saved_version(folder.path()), 2);
    EXPECT_EQ(std::ssize(folder.names()), ranks + 1);
  }
  for (const char* name : {"open", "create", "write", "fsync", "close", "rename"}) {
    EXPECT_TRUE(failed_calls.contains(name)) << name;
  }
}

TEST(Durability, FailingEachCallInTurnNeverLosesTheLastCheckpoint) {
  fail_each_call(Fault::kOnce, 1);
  fail_each_call(Fault::kOnce, 3);
}

TEST(Durability, ADiskThatFillsAtAnyPointNeverLosesTheLastCheckpoint) {
  fail_each_call(Fault::kFullDisk, 1);
  fail_each_call(Fault::kFullDisk, 3);
}

TEST(Durability, AKillAtAnyPointLeavesOneWholeCheckpoint) {
  for (const int ranks : {1, 3}) {
    std::vector<int> versions;
    for (int at = 0, count = count_calls(ranks); at < count; ++at) {
      const Scratch folder;
      ASSERT_EQ(Job(small_model(ranks), folder.path(), 1).save(), kOk);
      ASSERT_TRUE(save_and_kill(ranks, folder.path(), 2, at));
      versions.push_back(saved_version(folder.path()));
      ASSERT_EQ(Job(small_model(2), folder.path(), 3).save(), kOk);
      EXPECT_EQ(folder.names().size(), 3U) << "debris outlived the next save";
    }
    EXPECT_TRUE(std::ranges::is_sorted(versions));
    EXPECT_EQ(versions.front(), 1);
    EXPECT_EQ(versions.back(), 2);
  }
}

TEST(Durability, SavesThatAreKilledOneAfterAnotherDoNotPileUp) {
  const Scratch folder;
  ASSERT_EQ(Job(small_model(1), folder.path(), 1).save(), kOk);
  int latest = 1;
  for (int at = 0; save_and_kill(1, folder.path(), at + 2, at); ++at) {
    const int version = saved_version(folder.path());
    ASSERT_TRUE(version == latest || version == at + 2) << at;
    latest = version;
    EXPECT_LE(folder.names(".safetensors").size(), 2U);
  }
  EXPECT_GT(latest, 1);
}

// A power cut loses whatever was not synced: a file's contents, or the folder's entries.
TEST(Durability, AllIsSyncedBeforeTheRenameAndTheRenameBeforeAnyRemoval) {
  const Scratch scratch;
  calls_of_save(3, scratch / "folder");
  std::set<std::string> unsynced;
  int renames = 0;
  int removals = 0;
  for (const SystemCall& call : calls_of_save(3, scratch / "folder")) {
    if (call.name == "write") unsynced.insert(call.file);
    if (call.name == "fsync") unsynced.erase(call.file);
    if (call.name == "create" && call.file.ends_with(".safetensors")) unsynced.insert("folder");
    if (call.name == "rename" || call.name == "unlink") {
      EXPECT_EQ(unsynced, std::set<std::string>{}) << call.name;
      ++(call.name == "rename" ? renames : removals);
      EXPECT_EQ(renames, 1);
    }
    if (call.name == "rename") unsynced.insert("folder");
  }
  EXPECT_EQ(removals, 3);
}

TEST(Durability, NewFoldersAreSyncedInTheirParents) {
  const Scratch scratch;
  std::vector<std::string> order;
  for (const SystemCall& call : calls_of_save(1, scratch / "outer/inner")) {
    if (call.name == "mkdir" || call.name == "fsync") order.push_back(call.name + " " + call.file);
  }
  order.resize(4);
  const std::string top = std::filesystem::path(scratch.path()).filename();
  EXPECT_EQ(order, (std::vector<std::string>{"mkdir outer", "fsync " + top, "mkdir inner",
                                             "fsync outer"}));
}

TEST(Durability, InterruptedAndShortCallsAreResumed) {
  const Scratch folder;
  const Faults faults(Fault::kRestless);
  ASSERT_EQ(Job(small_model(2), folder.path(), 1).save(), kOk);
  EXPECT_EQ(saved_version(folder.path()), 1);
}

TEST(Durability, OtherFilesInTheFolderAreLeftAlone) {
  const Scratch folder;
  const Scratch outside;
  const std::string stem = "muon-0123456789abcdef";
  const std::vector<std::string> others = {"manifest.json",
                                           "model.safetensors",
                                           "muon-",
                                           "muon-notes.draft",
                                           stem,
                                           stem + "-1.safetensors",
                                           stem + "-00000.safetensors.bak"};
  for (const std::string& name : others) folder.write(name, "mine");
  outside.write("target", "mine");
  std::filesystem::create_symlink(outside / "target", folder / (stem + "-00000.safetensors"));
  std::filesystem::create_symlink(outside / "target", folder / kManifestName);
  std::filesystem::create_directory(folder / (stem + ".draft"));

  for (const int version : {1, 2}) {
    ASSERT_EQ(Job(small_model(1), folder.path(), version).save(), kOk);
  }
  EXPECT_EQ(saved_version(folder.path()), 2);
  EXPECT_EQ(folder.names().size(), others.size() + 4);
  for (const std::string& name : others) EXPECT_EQ(folder.read(name), "mine");
  EXPECT_EQ(outside.read("target"), "mine");
}

TEST(Durability, ADamagedManifestKeepsItsDataUntilASaveSucceeds) {
  const Scratch folder;
  ASSERT_EQ(Job(small_model(1), folder.path(), 1).save(), kOk);
  const std::string old_file = folder.names(".safetensors").at(0);
  folder.write(kManifestName, "{");
  {
    const Faults faults(Fault::kFullDisk, 0);
    EXPECT_NE(Job(small_model(1), folder.path(), 2).save(), kOk);
  }
  EXPECT_TRUE(std::filesystem::exists(folder / old_file));
  ASSERT_EQ(Job(small_model(1), folder.path(), 2).save(), kOk);
  EXPECT_EQ(folder.names().size(), 2U);
}

TEST(Durability, TwoSavesCannotUseAFolderAtOnce) {
  const Scratch folder;
  checkpoint::Folder other_save(folder.path());
  other_save.lock();
  EXPECT_TRUE(failed_with(Job(small_model(2), folder.path(), 1).save(), MUON_ERROR_IO,
                          "another save is using the folder"));
}

TEST(Durability, RanksThatDoNotShareTheFolderAreRefused) {
  const Scratch folder;
  const Scratch elsewhere;
  ASSERT_EQ(Job(small_model(2), folder.path(), 1).save(), kOk);
  ASSERT_EQ(Job(small_model(2), elsewhere.path(), 5).save(), kOk);
  Job job(small_model(2), folder.path(), 2);
  job.requests[1].path = elsewhere.path();
  EXPECT_TRUE(failed_with(job.save(), MUON_ERROR_IO, "a file system that they share"));
  EXPECT_EQ(saved_version(folder.path()), 1);
  EXPECT_TRUE(failed_with(job.load(), MUON_ERROR_MISMATCH, "different checkpoints"));
  EXPECT_TRUE(job.holds(2));
}

TEST(Durability, APathThatIsAFileIsRefused) {
  const Scratch folder;
  folder.write("file", "mine");
  EXPECT_TRUE(failed_with(Job(small_model(2), folder / "file", 1).save(), MUON_ERROR_IO,
                          "Not a directory"));
  EXPECT_EQ(folder.read("file"), "mine");
}

}  // namespace
}  // namespace muon::test
