# Ends the installation with the transports that were left out, and what to install for each.

set(left_out "")
function(note_if_left_out target transports remedy)
  if(NOT TARGET ${target})
    set(left_out "${left_out}  ${transports}: ${remedy}\n" PARENT_SCOPE)
  endif()
endfunction()

if(CROSSDOCK_CUDA)
  note_if_left_out(crossdock_cuda "cuda_ipc, nccl, and GPU memory" "put nvcc 12.3 or later on the PATH")
else()
  note_if_left_out(crossdock_cuda "cuda_ipc, nccl, and GPU memory" "set CROSSDOCK_CUDA to ON")
endif()
note_if_left_out(crossdock_verbs rdma "install libibverbs-dev (rdma-core 35 or later)")
note_if_left_out(crossdock_libfabric libfabric "install libfabric-dev (1.17 or later)")
note_if_left_out(crossdock_ucx ucx "install libucx-dev")

if(NOT left_out)
  install(CODE [[message("crossdock was built with every transport.")]] COMPONENT note)
  return()
endif()

set(left_out "crossdock was built without these transports. To add one, do as it says, and install again.\n${left_out}")
if(REQUIRE_EVERY_TRANSPORT)
  message(FATAL_ERROR "${left_out}")
endif()
set(note "${PROJECT_BINARY_DIR}/left_out.txt")
file(WRITE "${note}" "\n${left_out}")
install(CODE "message([[${left_out}]])" COMPONENT note)
if(SKBUILD_STATE STREQUAL wheel)
  # pip hides the output of a build that succeeds, so the note also goes straight to the terminal, if there is one.
  install(CODE "execute_process(COMMAND sh -c [[cat \"$0\" >/dev/tty]] [[${note}]] ERROR_QUIET)" COMPONENT note)
endif()
