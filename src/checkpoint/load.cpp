// A load stages all that this rank needs in host memory, and applies it once every rank has done
// so.
#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "src/checkpoint/catalog.hpp"
#include "src/checkpoint/checkpoint.hpp"
#include "src/checkpoint/data_file.hpp"
#include "src/checkpoint/manifest.hpp"
#include "src/layout/box_index.hpp"

namespace muon::checkpoint {
namespace {

constexpr int64_t kReadBytes = 256 * kChunkBytes;

// The future contents of one box of one tensor, dense and in the tensor's type.
struct Incoming {
  const HeldParam* param = nullptr;
  const HeldTensor* tensor = nullptr;
  size_t box = 0;
  std::vector<std::byte> bytes;

  [[nodiscard]] const Box& where() const { return param->boxes[box]; }
  [[nodiscard]] const StridedData& block() const { return tensor->blocks[box]; }
};

// What a saved piece has of one of this rank's boxes.
struct Overlap {
  size_t piece_number = 0;
  size_t box = 0;
  Box piece;
  Box common;
};

// An overlap that goes into staged[target].
struct Need {
  size_t target = 0;
  const Overlap* overlap = nullptr;
};

// Joins ascending runs of a stored tensor into reads, wherever no whole chunk lies between them.
class RunReader {
 public:
  RunReader(DataFileReader& file, StoredTensor stored, Incoming& target)
      : file_(file), stored_(stored), target_(target) {}

  // Offsets and `count` are in elements.
  void add(int64_t source, int64_t target, int64_t count) {
    const int64_t size = size_of(stored_.dtype);
    for (int64_t done = 0; done < count; done += kReadBytes / size) {
      const ByteRun run{.begin = stored_.offset + (source + done) * size,
                        .bytes = std::min((count - done) * size, kReadBytes),
                        .target = target + done};
      if (!runs_.empty() && !joins(run)) flush();
      runs_.push_back(run);
    }
  }

  void flush() {
    const int64_t begin = runs_.front().begin;
    const std::byte* bytes = file_.read(begin, runs_.back().end() - begin);
    const Dtype dtype = target_.tensor->dtype;
    for (const ByteRun& run : runs_) {
      convert(target_.bytes.data() + run.target * size_of(dtype), dtype, bytes + run.begin - begin,
              stored_.dtype, run.bytes / size_of(stored_.dtype));
    }
    runs_.clear();
  }

 private:
  struct ByteRun {
    int64_t begin = 0;
    int64_t bytes = 0;
    int64_t target = 0;

    [[nodiscard]] int64_t end() const { return begin + bytes; }
  };

  [[nodiscard]] bool joins(const ByteRun& run) const {
    return run.begin / kChunkBytes <= (runs_.back().end() - 1) / kChunkBytes + 1 &&
           run.end() - runs_.front().begin <= kReadBytes;
  }

  DataFileReader& file_;
  StoredTensor stored_;
  Incoming& target_;
  std::vector<ByteRun> runs_;
};

void read_overlap(DataFileReader& file, const std::string& key, const Overlap& overlap,
                  Incoming& target) {
  const Box& piece = overlap.piece;
  const Box& held = target.where();
  const std::span<const int64_t> extent = overlap.common.sizes();
  // Trailing dimensions form one run for as long as the later ones are whole on both sides.
  size_t outer = extent.size();
  int64_t run = 1;
  while (outer > 0) {
    run *= extent[--outer];
    if (extent[outer] != piece.extent[outer] || extent[outer] != held.extent[outer]) break;
  }
  const Index piece_strides = dense_strides(piece.sizes());
  const Index held_strides = dense_strides(held.sizes());
  RunReader reader(file, file.find(key, {piece.sizes().begin(), piece.sizes().end()}), target);
  for_each_offset(
      extent.first(outer), piece_strides, held_strides,
      [&](int64_t source, int64_t offset) { reader.add(source, offset, run); },
      offset_within(piece, overlap.common, piece_strides),
      offset_within(held, overlap.common, held_strides));
  reader.flush();
}

// `pieces` is a catalog's list of `count` boxes.
std::vector<Overlap> find_overlaps(std::span<const int64_t> pieces, size_t count,
                                   const std::vector<Box>& held) {
  const BoxIndex index(held);
  const size_t ndim = held.front().ndim;
  std::vector<Overlap> overlaps;
  for (size_t number = 0; number < count; ++number) {
    const Box piece = box_of(pieces.subspan(2 * number * ndim, ndim),
                             pieces.subspan((2 * number + 1) * ndim, ndim));
    for (const size_t box : index.touching(piece)) {
      if (const std::optional<Box> common = intersect(piece, held[box]))
        overlaps.push_back({number, box, piece, *common});
    }
  }
  return overlaps;
}

[[noreturn]] void report_no_manifest() {
  fail(MUON_ERROR_IO, "there is no such file, so no save has finished here");
}

class Loader {
 public:
  explicit Loader(const Call& call) : call_(call), copier_(call.device_copy) {}

  // On rank 0.
  std::string read_catalog() {
    std::string first_line;
    const Folder& folder = folder_.emplace(call_.path);
    const Manifest manifest = about(kManifestName, [&] {
      const std::optional<std::string> text = read_manifest_text(folder);
      if (!text) report_no_manifest();
      first_line = text->substr(0, text->find('\n'));
      return parse_manifest(*text);
    });
    Catalog catalog = make_catalog(manifest, call_.params);
    catalog.first_line = std::move(first_line);
    return to_bytes(catalog);
  }

  // Reads and checks everything, and changes nothing.
  void stage(const Catalog& catalog, int32_t rank) {
    const Folder& folder = folder_ ? *folder_ : folder_.emplace(call_.path);
    if (rank != 0 && !manifest_starts_with(folder, catalog.first_line)) {
      fail(MUON_ERROR_MISMATCH, "ranks 0 and ", rank,
           " found different checkpoints; all ranks must name one folder");
    }
    Needs needs;
    for (size_t i = 0; i < call_.params.size(); ++i)
      plan(call_.params[i], catalog, catalog.entries[i], needs);
    for (const auto& entry : needs) {
      const FileRecord& file = catalog.files[entry.first];
      about(file.name, [&] { read(folder, file, entry.second); });
    }
  }

  // Allocates nothing, so only a failing device can stop it halfway.
  std::vector<int64_t> apply() {
    for (const Incoming& staged : staged_) {
      copier_.write(staged.block(), staged.where().sizes(), staged.tensor->dtype,
                    staged.bytes.data());
    }
    return std::move(steps_);
  }

 private:
  // By file, so that one is open at a time, and only if it holds something for this rank.
  using Needs = std::map<int64_t, std::vector<Need>>;

  static bool manifest_starts_with(const Folder& folder, const std::string& line) {
    return about(kManifestName, [&] {
      const std::optional<InputFile> file = folder.open(kManifestName);
      if (!file) report_no_manifest();
      return file->read_text(0, std::min(file->size(), std::ssize(line))) == line;
    });
  }

  void plan(const HeldParam& param, const Catalog& catalog, const Catalog::Entry& entry,
            Needs& needs) {
    steps_.push_back(entry.steps);
    if (param.boxes.empty()) return;
    const size_t first = staged_.size();
    for (size_t box = 0; box < param.boxes.size(); ++box) {
      const Box& held = param.boxes[box];
      for (const HeldTensor& tensor : param.tensors) {
        staged_.push_back({&param, &tensor, box,
                           std::vector<std::byte>(held.elements() * size_of(tensor.dtype))});
        copier_.reserve(tensor.blocks[box], held.sizes(), tensor.dtype);
      }
    }
    const Numbers& files = catalog.lists[entry.files];
    const auto [known, is_new] = overlaps_.try_emplace({entry.boxes, param.boxes});
    if (is_new)
      known->second = find_overlaps(catalog.lists[entry.boxes], files.size(), param.boxes);
    for (const Overlap& overlap : known->second) {
      for (size_t tensor = 0; tensor < param.tensors.size(); ++tensor) {
        if ((entry.saved_tensors >> tensor & 1) == 0) continue;
        needs[files[overlap.piece_number]].push_back(
            {first + overlap.box * param.tensors.size() + tensor, &overlap});
      }
    }
  }

  void read(const Folder& folder, const FileRecord& record, const std::vector<Need>& needs) {
    DataFileReader file(folder, record);
    for (const Need& need : needs) {
      Incoming& target = staged_[need.target];
      const std::string key =
          tensor_key(target.param->name, target.tensor->role, need.overlap->piece);
      about(key, [&] { read_overlap(file, key, *need.overlap, target); });
    }
  }

  const Call& call_;
  std::optional<Folder> folder_;
  DenseCopier copier_;
  // By the list of the saved boxes, and this rank's boxes.
  std::map<std::pair<int64_t, std::vector<Box>>, std::vector<Overlap>> overlaps_;
  std::vector<Incoming> staged_;
  std::vector<int64_t> steps_;
};

}  // namespace

std::vector<int64_t> load(const Call& call, const Peers& peers) {
  Loader loader(call);
  about(concat("cannot load ", call.path), [&] {
    const std::vector<std::string> said =
        peers.together([&] { return peers.rank == 0 ? loader.read_catalog() : ""; });
    peers.together([&] {
      loader.stage(catalog_from_bytes(said.front()), peers.rank);
      return "";
    });
  });
  return loader.apply();
}

}  // namespace muon::checkpoint
