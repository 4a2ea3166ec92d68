#pragma once

#include <Python.h>
#include <muon.h>

// Calls from the library's threads into Python. Each takes the GIL, unless the interpreter is on
// its way out: a thread that asks for it then is ended on the spot, with C++ frames on its stack.
namespace meshmuon {

// Points `callbacks` at `adapter`, which is kept alive until the library releases it.
// `adapter.exchange(tag, sends, receives, timeout_ms)` gets lists of (peer, memoryview), and
// returns None or (status, message). `adapter.abort()` takes nothing.
void lend_transport(muon_callbacks* callbacks, PyObject* adapter);

// Sends the mesh's log lines to `dispatch(token, level, message)`, which is kept alive for good.
void lend_log(muon_mesh_desc* desc, PyObject* dispatch, void* token);

// Turns later callbacks away, and waits up to `timeout_ms` for those that are running.
void close_callbacks(int64_t timeout_ms);

// For the child of a fork, which has none of the threads that were in a callback.
void forget_running_callbacks();

}  // namespace meshmuon
