#include "src/checkpoint/catalog.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "src/base/error.hpp"

namespace muon::checkpoint {
namespace {

bool has_role(const ParamRecord& record, const std::string& role) {
  return std::ranges::find(record.roles, role) != record.roles.end();
}

const ParamRecord& find_record(const Manifest& manifest, const HeldParam& param) {
  const auto found = manifest.params.find(param.name);
  if (found == manifest.params.end()) {
    refuse(param.name, ": the checkpoint has no parameter of this name",
           manifest.params.empty() ? "" : "; its names are like " + manifest.params.begin()->first);
  }
  const ParamRecord& record = found->second;
  if (record.shape != param.shape) {
    refuse(param.name, ": its shape is ", param.shape, ", but it was saved with ", record.shape);
  }
  if (record.algorithm != param.algorithm) {
    refuse(param.name, ": it uses ", param.algorithm, ", but its state was saved by ",
           record.algorithm, "; put it in a group of that kind");
  }
  for (const HeldTensor& tensor : param.tensors) {
    if (tensor.optional || has_role(record, tensor.role)) continue;
    refuse(param.name, ": the checkpoint was saved without its ", tensor.role);
  }
  return record;
}

// Both of these take a catalog's fields in the order of for_each_field().
struct FieldWriter {
  std::string bytes;

  void raw(const void* data, size_t size) { bytes.append(static_cast<const char*>(data), size); }
  template <typename Items>
  void length(const Items& items) {
    const size_t count = items.size();
    raw(&count, sizeof count);
  }
};

struct FieldReader {
  std::string_view bytes;

  void raw(void* data, size_t size) {
    bytes.remove_prefix(bytes.copy(static_cast<char*>(data), size));
  }
  template <typename Items>
  void length(Items& items) {
    size_t count = 0;
    raw(&count, sizeof count);
    items.resize(count);
  }
};

template <typename AnyCatalog, typename Stream>
void for_each_field(AnyCatalog& catalog, Stream& stream) {
  const auto array = [&](auto& items) {
    stream.length(items);
    if (!items.empty()) stream.raw(items.data(), items.size() * sizeof items[0]);
  };
  array(catalog.first_line);
  array(catalog.entries);
  stream.length(catalog.lists);
  for (auto& list : catalog.lists) array(list);
  stream.length(catalog.files);
  for (auto& file : catalog.files) {
    array(file.name);
    array(file.header_checksum);
    stream.raw(&file.bytes, sizeof file.bytes);
  }
}

}  // namespace

Catalog make_catalog(const Manifest& manifest, const std::vector<HeldParam>& params) {
  Catalog catalog{.files = manifest.files};
  std::map<Numbers, int64_t> numbers;
  const auto number_of = [&](Numbers list) {
    return numbers.try_emplace(std::move(list), numbers.size()).first->second;
  };
  for (const HeldParam& param : params) {
    const ParamRecord& record = find_record(manifest, param);
    Catalog::Entry& entry = catalog.entries.emplace_back(Catalog::Entry{.steps = record.steps});
    for (size_t i = 0; i < param.tensors.size(); ++i) {
      if (has_role(record, param.tensors[i].role)) entry.saved_tensors |= int64_t{1} << i;
    }
    Numbers boxes;
    Numbers files;
    for (const auto& [file, box] : record.pieces) {
      boxes.insert(boxes.end(), box.start().begin(), box.start().end());
      boxes.insert(boxes.end(), box.sizes().begin(), box.sizes().end());
      files.push_back(file);
    }
    entry.boxes = number_of(std::move(boxes));
    entry.files = number_of(std::move(files));
  }
  catalog.lists.resize(numbers.size());
  for (const auto& [list, number] : numbers) catalog.lists[number] = list;
  return catalog;
}

std::string to_bytes(const Catalog& catalog) {
  FieldWriter writer;
  for_each_field(catalog, writer);
  return std::move(writer.bytes);
}

Catalog catalog_from_bytes(std::string_view bytes) {
  Catalog catalog;
  FieldReader reader{bytes};
  for_each_field(catalog, reader);
  return catalog;
}

}  // namespace muon::checkpoint
