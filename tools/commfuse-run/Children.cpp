//===- Children.cpp - Processes that do not outlive this one --------------===//

#include "Children.h"

#include <atomic>
#include <csignal>
#include <sys/prctl.h>
#include <sys/wait.h>

namespace commfuse::run {
namespace {

sigset_t interrupts;

struct FirstError {
  std::atomic_flag claimed;
  std::atomic<bool> written;
  char text[1 << 16];
};

FirstError &asFirstError(const Mapping &memory) {
  return *reinterpret_cast<FirstError *>(memory.data());
}

/// Whether a child has ended as it does after an error of its own.
bool hasReported(int status) {
  return WIFEXITED(status) && WEXITSTATUS(status) == 1;
}

[[noreturn]] void throwInterrupted(int signal) {
  throw Exit{128 + signal, concat("interrupted by SIG", sigabbrev_np(signal))};
}

void holdSignals() {
  sigemptyset(&interrupts);
  sigaddset(&interrupts, SIGINT);
  sigaddset(&interrupts, SIGTERM);
  // nohup ignores it, which blocking would undo.
  struct sigaction hangUp;
  if (sigaction(SIGHUP, nullptr, &hangUp) == 0 && hangUp.sa_handler != SIG_IGN)
    sigaddset(&interrupts, SIGHUP);
  sigset_t held = interrupts;
  sigaddset(&held, SIGCHLD);
  sigprocmask(SIG_BLOCK, &held, nullptr);
  std::signal(SIGCHLD, SIG_DFL);
  // A file that grows too large is then an error of the write.
  std::signal(SIGXFSZ, SIG_IGN);
  // Orphaned grandchildren become ours to reap.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

} // namespace

int runTool(const char *name, const std::function<void()> &work) {
  Exit exit{0};
  try {
    holdSignals();
    work();
  } catch (const Exit &thrown) {
    exit = thrown;
  } catch (const std::exception &error) {
    exit = {1, error.what()};
  }
  if (!exit.message.empty())
    std::fprintf(stderr, "%s: error: %s\n", name, exit.message.c_str());
  return exit.status;
}

void checkInterrupted() {
  timespec now{};
  if (int signal = sigtimedwait(&interrupts, nullptr, &now); signal > 0)
    throwInterrupted(signal);
}

Children::Children()
    : firstError(Mapping::shareWithChildren(sizeof(FirstError))) {}

Children::~Children() {
  for (const auto &[process, name] : running)
    kill(process, SIGKILL);
  for (const auto &[process, name] : running)
    waitpid(process, nullptr, 0);
  if (processGroup != 0 && kill(-processGroup, SIGKILL) == 0)
    while (waitpid(-processGroup, nullptr, 0) > 0) {
    }
}

void Children::start(std::string name, const std::function<void()> &work) {
  pid_t parent = getpid();
  std::fflush(nullptr);
  pid_t process = fork();
  if (process < 0)
    failWithErrno("cannot start ", name);
  if (process > 0) {
    running.emplace(process, std::move(name));
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent)
    _exit(1);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  runOrExit(work);
  std::fflush(nullptr);
  _exit(0);
}

void Children::runOrExit(const std::function<void()> &work) {
  try {
    work();
  } catch (const std::exception &error) {
    FirstError &first = asFirstError(firstError);
    // An exit now could get the first to fail killed in mid-sentence.
    while (first.claimed.test_and_set())
      pause();
    std::string_view(error.what()).copy(first.text, sizeof(first.text) - 1);
    first.written = true;
    _exit(1);
  }
}

void Children::reapFinished() {
  std::optional<std::pair<std::string, int>> failed;
  bool isProgram = false;
  for (auto child = running.begin(); child != running.end();) {
    int status;
    if (waitpid(child->first, &status, WNOHANG) <= 0) {
      ++child;
      continue;
    }
    // A rank that has died is the cause of the errors that others report.
    if (status != 0 &&
        (!failed || WIFSIGNALED(status) || hasReported(failed->second))) {
      failed = {child->second, status};
      isProgram = child->first == processGroup;
    }
    child = running.erase(child);
  }
  if (!failed)
    return;
  auto [name, status] = *failed;
  // Ctrl-C reaches the children too, and is the reason then.
  checkInterrupted();
  if (WIFSIGNALED(status))
    fail(name, " died: ", strsignal(WTERMSIG(status)));
  if (FirstError &first = asFirstError(firstError);
      first.written && hasReported(status))
    fail(first.text);
  if (isProgram)
    throw Exit{WEXITSTATUS(status)};
  fail(name, " died with status ", WEXITSTATUS(status));
}

void Children::wait() {
  sigset_t awaited = interrupts;
  sigaddset(&awaited, SIGCHLD);
  for (reapFinished(); !running.empty(); reapFinished())
    if (int signal = sigwaitinfo(&awaited, nullptr);
        signal > 0 && signal != SIGCHLD)
      throwInterrupted(signal);
}

void Children::execute(const std::vector<std::string> &command,
                       const std::string &temporaryDirectory) {
  start(command.front(), [&] {
    setpgid(0, 0);
    // Outside the terminal's group, a write to it could stop the program.
    std::signal(SIGTTOU, SIG_IGN);
    setenv("TMPDIR", temporaryDirectory.c_str(), /*replace=*/1);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    std::vector<char *> arguments;
    for (const std::string &argument : command)
      arguments.push_back(const_cast<char *>(argument.c_str()));
    arguments.push_back(nullptr);
    execv(arguments.front(), arguments.data());
    failWithErrno("cannot run ", command.front());
  });
  processGroup = running.begin()->first;
  wait();
}

} // namespace commfuse::run
