#include "optim/data/python.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "optim/data/hub.h"
#include "tests/optim/data/support.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

void write_program(const fs::path& path, const std::string& script) {
  write_file(path, "#!/bin/sh\n" + script + "\n");
  fs::permissions(path, fs::perms::owner_all);
}

TEST(Interpreter, IsFoundInOrder) {
  const ScratchFolder build;
  const ScopedVariable unset("SPILLWAY_PYTHON", nullptr);
  EXPECT_EQ(data::find_python(build / "bin"), "python3");
  for (const char* name : {"bin/python3", "venv/bin/python"}) {
    write_program(build / name, "");
    EXPECT_EQ(data::find_python(build / "bin"), build / name);
  }
  const ScopedVariable chosen("SPILLWAY_PYTHON", "mine");
  EXPECT_EQ(data::find_python(build / "bin"), "mine");
}

TEST(Interpreter, ThatDiesIsReportedWithWhatItPrinted) {
  const ScratchFolder folder;
  write_program(folder / "python", "echo broken >&2; exit 3");
  const ScopedVariable chosen("SPILLWAY_PYTHON", (folder / "python").c_str());
  EXPECT_THAT(refusal_of(data::describe_python), AllOf(HasSubstr("status 3"), HasSubstr("broken")));
}

using Packages = TokenizerTest;

TEST_F(Packages, ThatAreMissingComeWithARemedy) {
  const std::string described = data::describe_python();
  const ScopedVariable real("REAL_PYTHON", described.substr(0, described.rfind(" (")).c_str());
  write_program(folder / "bare", R"(exec "$REAL_PYTHON" -I -S "$@")");
  const ScopedVariable chosen("SPILLWAY_PYTHON", (folder / "bare").c_str());
  EXPECT_THAT(refusal("words", "book.txt"), AllOf(HasSubstr("lacks tokenizers"), HasSubstr("-m pip install")));
}

TEST_F(Packages, EndWithTheProgramEvenWhileTheyWait) {
  // The helper inherits a pipe, which closes when it ends. It waits for ever to read a template that nobody writes.
  ASSERT_EQ(mkfifo((options.chat_template = folder / "template").c_str(), 0600), 0);
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const pid_t program = fork();
  if (program == 0) {
    data::Python python(options, nullptr);
    python.send("rows", {"rows", R"([[1, {"instruction": "a", "output": "b"}]])"});
    pause();
  }
  close(ends[1]);
  const File lifeline(ends[0], "pipe");
  const File writer(::open(options.chat_template.c_str(), O_WRONLY), "template");  // Returns once the helper reads.
  kill(program, SIGKILL);
  waitpid(program, nullptr, 0);
  pollfd closed{.fd = lifeline.descriptor(), .events = POLLIN};
  EXPECT_EQ(poll(&closed, 1, 60'000), 1);
}

TEST(Hub, IsNotAskedAboutPaths) {
  const ScratchFolder folder;
  const ScopedVariable python("SPILLWAY_PYTHON", (folder / "absent").c_str());
  EXPECT_EQ(resolve_model(folder.path(), "", true, nullptr).folder, folder.path());
  EXPECT_THAT(refusal_of([&] { resolve_model(folder.path(), "v2", true, nullptr); }), HasSubstr("is a folder"));
  write_file(folder / "config.json", "{}");
  EXPECT_THAT(refusal_of([&] { resolve_model(folder / "config.json", "", true, nullptr); }), HasSubstr("is a file"));
  for (const char* name : {"", "./absent", "/absent", "a/b/c", "two words"}) {
    EXPECT_THAT(refusal_of([&] { resolve_model(name, "", true, nullptr); }),
                HasSubstr("neither a folder nor a hub name"));
  }
}

using OfflineHub = TokenizerTest;

TEST_F(OfflineHub, ServesItsCacheAndOnlySafetensors) {
  const ScopedVariable offline("HF_HUB_OFFLINE", "1");
  const ScopedVariable hub_cache("HF_HUB_CACHE", (folder / "hub").c_str());
  const std::string commit(40, 'a');
  const fs::path snapshot = folder / "hub/models--owner--tiny/snapshots" / commit;
  write_file(folder / "hub/models--owner--tiny/refs/main", commit);
  write_file(snapshot / "config.json", "{}");
  write_file(snapshot / "pytorch_model.bin", "");
  const auto with_weights = [&] { return resolve_model("owner/tiny", "", true, notify).folder; };

  EXPECT_EQ(resolve_model("owner/tiny", "", false, notify).commit, commit);
  const std::string older(40, 'b');
  write_file(folder / "hub/models--owner--tiny/refs/v1", older);
  write_file(snapshot.parent_path() / older / "config.json", "{}");
  EXPECT_EQ(resolve_model("owner/tiny", "v1", false, notify).commit, older);
  EXPECT_THAT(refusal_of(with_weights), HasSubstr("the weights of owner/tiny cannot be downloaded"));
  write_file(snapshot / "model.safetensors.index.json", R"({"weight_map": {"w": "pytorch_model.bin"}})");
  EXPECT_THAT(refusal_of(with_weights), HasSubstr("not a safetensors file"));
  write_file(snapshot / "model.safetensors.index.json", R"({"weight_map": {"w": "part.safetensors"}})");
  write_file(snapshot / "part.safetensors", "");
  EXPECT_EQ(with_weights(), snapshot);
  EXPECT_THAT(refusal_of([&] { resolve_model("owner/other", "", false, notify); }), HasSubstr("cannot be downloaded"));
}

}  // namespace
}  // namespace spillway::test
