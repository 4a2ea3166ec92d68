// The little of XLA's stable FFI ABI that the handler reads. Declaring it here keeps jaxlib out of
// the build, so that one wheel serves every JAX release; a test holds each offset to jaxlib's own
// header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace meshmuon::xla {

// The newest minor version of API 0 that these declarations were checked against.
inline constexpr int kMinorVersion = 6;

inline constexpr int kMetadataExtension = 1;
inline constexpr int kInvalidArgument = 3;
inline constexpr int kInternal = 13;
inline constexpr int kArrayAttribute = 1;
inline constexpr int kU8 = 6;
inline constexpr int kF16 = 10;
inline constexpr int kF32 = 11;
inline constexpr int kF64 = 12;
inline constexpr int kBf16 = 16;

struct Error;

// How most structs start.
template <typename Struct>
struct Header {
  size_t size = sizeof(Struct);
  void* extension = nullptr;
};

struct Version {
  Header<Version> header;
  int major_number = 0;
  int minor_number = 0;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct Extension {
  size_t size;
  int kind;
  Extension* next;
  Metadata* metadata;  // In the metadata extension only.
};

struct NewError {
  Header<NewError> header;
  const char* message = nullptr;
  int code = 0;
};

struct StreamQuery {
  Header<StreamQuery> header;
  void* context = nullptr;
  void* stream = nullptr;
};

struct Api {
  Header<Api> header;
  Version version;
  const void* internal;
  Error* (*new_error)(NewError*);
  const void* unused[3];
  Error* (*get_stream)(StreamQuery*);
};

struct Buffer {
  Header<Buffer> header;
  int dtype;
  void* data;
  int64_t ndim;
  const int64_t* shape;
};

struct Buffers {
  Header<Buffers> header;
  int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Array {
  int dtype;
  size_t count;
  const void* data;
};

struct Attributes {
  Header<Attributes> header;
  int64_t count;
  const int* kinds;
  const void* names;
  const void* const* items;
};

struct Frame {
  size_t size;
  Extension* extension;
  const Api* api;
  void* context;
  int stage;
  Buffers inputs;
  Buffers outputs;
  Attributes attributes;
};

}  // namespace meshmuon::xla
