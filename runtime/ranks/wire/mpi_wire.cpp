#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/host/shared_library.h"
#include "runtime/ranks/wire/sign_in.h"
#include "runtime/ranks/wire/wire.h"

namespace spillway {
namespace {

constexpr int kNoteTag = 0;
constexpr int kFirstChannelTag = 1;
constexpr int64_t kLongestPiece = 256 * kMiB;  // MPI counts bytes in an int.

// MPI reads a note after the call that sends it has returned.
constexpr std::array kNotes = {Note::kAlive,    Note::kRollCall, Note::kWaiting, Note::kBusy,
                               Note::kFinished, Note::kFailed,   Note::kGone,    Note::kEnd};

// The launcher's own library, which a copy in a wheel could not stand in for. Versions 3 to 5 share this interface.
struct OpenMpi {
  SharedLibrary library{std::array<std::filesystem::path, 1>{"libmpi.so.40"},
                        "ranks that mpirun or srun starts need Open MPI's library, so name its folder in "
                        "LD_LIBRARY_PATH. On one machine --nproc needs neither",
                        SharedLibrary::Symbols::kForItsPlugins};

  MPI_Comm world = library.find<ompi_communicator_t>("ompi_mpi_comm_world");
  MPI_Datatype byte = library.find<ompi_datatype_t>("ompi_mpi_byte");
  MPI_Errhandler errors_return = library.find<ompi_errhandler_t>("ompi_mpi_errors_return");
  MPI_Request no_request = library.find<ompi_request_t>("ompi_request_null");

// NOLINTBEGIN(bugprone-macro-parentheses,readability-identifier-naming): it declares members under MPI's names.
#define SPILLWAY_MPI(name) decltype(MPI_##name)* name = library.find<decltype(MPI_##name)>("MPI_" #name)
  SPILLWAY_MPI(Abort);
  SPILLWAY_MPI(Comm_set_errhandler);
  SPILLWAY_MPI(Comm_size);
  SPILLWAY_MPI(Error_string);
  SPILLWAY_MPI(Finalize);
  SPILLWAY_MPI(Get_count);
  SPILLWAY_MPI(Init_thread);
  SPILLWAY_MPI(Initialized);
  SPILLWAY_MPI(Iprobe);
  SPILLWAY_MPI(Irecv);
  SPILLWAY_MPI(Isend);
  SPILLWAY_MPI(Recv);
  SPILLWAY_MPI(Request_free);
  SPILLWAY_MPI(Testsome);
#undef SPILLWAY_MPI
  // NOLINTEND(bugprone-macro-parentheses,readability-identifier-naming)
};

// It uses only non-blocking messages between two ranks, since MPI's own waits spin, and cannot be given up.
class MpiWire final : public Wire {
 public:
  explicit MpiWire(const Launcher& launcher) : size_(launcher.size), sign_in_(launcher) {
    int was_started = 0;
    mpi_.Initialized(&was_started);
    if (was_started != 0) fail("MPI has already been started in this process, which can join a job only once");
    setenv("OMPI_MCA_mpi_yield_when_idle", "0", 0);  // The thread sleeps instead, which wakes sooner on a busy core.
  }

  void join() override {
    int provided = 0;
    int found = 0;
    mpi_.Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    mpi_.Comm_set_errhandler(mpi_.world, mpi_.errors_return);
    mpi_.Comm_size(mpi_.world, &found);
    if (found == size_) return;
    leave();
    refuse("the launcher started {} ranks, but MPI finds {}; use Open MPI's mpirun, or srun --mpi=pmix", size_, found);
  }

  std::string name_the_absent() override {
    sign_in_.renew();
    return sign_in_.name_the_absent();
  }

  void start(Transfer transfer) override {
    const auto shared = std::make_shared<const Transfer>(std::move(transfer));
    const auto& [peer, data, bytes] = shared->message;
    const int tag = kFirstChannelTag + shared->channel;
    for (int64_t offset = 0; offset < bytes; offset += kLongestPiece) {
      const auto count = static_cast<int>(std::min(kLongestPiece, bytes - offset));
      pieces_.push_back({shared, count});
      MPI_Request* request = &requests_.emplace_back();
      check(shared->is_receive ? mpi_.Irecv(data + offset, count, mpi_.byte, peer, tag, mpi_.world, request)
                               : mpi_.Isend(data + offset, count, mpi_.byte, peer, tag, mpi_.world, request),
            *shared);
    }
  }

  bool is_idle() const override { return requests_.empty(); }

  bool advance() override {
    if (is_idle()) return false;
    indices_.resize(requests_.size());
    statuses_.resize(requests_.size());
    int count = 0;
    const int result =
        mpi_.Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, indices_.data(), statuses_.data());
    if (result != MPI_SUCCESS && result != MPI_ERR_IN_STATUS) fail("MPI failed: {}", error_text(result));
    for (int i = 0; i < count; ++i) {
      finish(pieces_[indices_[i]], statuses_[i], result == MPI_SUCCESS ? result : statuses_[i].MPI_ERROR);
    }
    std::erase(requests_, mpi_.no_request);
    std::erase_if(pieces_, [](const Piece& piece) { return piece.transfer == nullptr; });
    return count > 0;
  }

  void send_note(int peer, Note note) override {
    MPI_Request request = mpi_.no_request;
    if (mpi_.Isend(std::ranges::find(kNotes, note), 1, mpi_.byte, peer, kNoteTag, mpi_.world, &request) ==
        MPI_SUCCESS) {
      mpi_.Request_free(&request);
    }
  }

  std::optional<HeardNote> hear_note() override {
    int found = 0;
    MPI_Status status;
    // A probe that finds nothing may bring in what the next one finds.
    for (int tries = 0; tries < 2 && found == 0; ++tries) {
      mpi_.Iprobe(MPI_ANY_SOURCE, kNoteTag, mpi_.world, &found, &status);
    }
    if (found == 0) return {};
    Note note{};
    // It has arrived whole, so this does not wait.
    mpi_.Recv(&note, 1, mpi_.byte, status.MPI_SOURCE, kNoteTag, mpi_.world, MPI_STATUS_IGNORE);
    return HeardNote{status.MPI_SOURCE, note};
  }

  void leave() override { mpi_.Finalize(); }
  void abort() override { mpi_.Abort(mpi_.world, 1); }

 private:
  struct Piece {
    std::shared_ptr<const Transfer> transfer;  // Shared by its unfinished pieces.
    int bytes;
  };

  std::string error_text(int code) const {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    mpi_.Error_string(code, text.data(), &length);
    return text.data();
  }

  void check(int result, const Transfer& transfer) const {
    if (result == MPI_SUCCESS) return;
    fail("{} with rank {} failed: {}", transfer.action, transfer.message.peer, error_text(result));
  }

  void finish(Piece& piece, const MPI_Status& status, int result) const {
    const std::shared_ptr<const Transfer> transfer = std::move(piece.transfer);
    check(result, *transfer);
    int bytes = piece.bytes;
    if (transfer->is_receive) mpi_.Get_count(&status, mpi_.byte, &bytes);
    require_length(*transfer, bytes, piece.bytes);
    if (transfer.use_count() == 1) transfer->done();
  }

  OpenMpi mpi_;
  int size_;
  SignIn sign_in_;
  std::vector<MPI_Request> requests_;
  std::vector<Piece> pieces_;
  std::vector<int> indices_;
  std::vector<MPI_Status> statuses_;
};

}  // namespace

std::unique_ptr<Wire> make_mpi_wire(const Launcher& launcher) { return std::make_unique<MpiWire>(launcher); }

}  // namespace spillway
