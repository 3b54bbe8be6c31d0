// Mends DPDK's memif driver, to which the dynamic linker gives these four functions in place of the libraries' own.
#pragma once

#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <rte_interrupts.h>

static void (*await_workers)(void);

#define DPDKS_OWN(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

// When its peer goes, the driver marks the port as down, calls this, and then unmaps the rings, all on DPDK's own thread
// and with no regard for a worker that is still reading them. So the workers must get out first.
int rte_intr_callback_unregister(const struct rte_intr_handle *handle, rte_intr_callback_fn callback, void *argument)
{
    await_workers();
    return DPDKS_OWN(rte_intr_callback_unregister)(handle, callback, argument);
}

// What a server has DPDK call when a peer connects. It is the only callback that a probe of memif registers.
static rte_intr_callback_fn accept_peer;
static __thread bool is_probing_memif, is_starting, is_closing;

int rte_intr_callback_register(const struct rte_intr_handle *handle, rte_intr_callback_fn callback, void *argument)
{
    if (is_probing_memif)
        accept_peer = callback;
    return DPDKS_OWN(rte_intr_callback_register)(handle, callback, argument);
}

// A server that is closed goes on listening, with a callback whose argument it frees, and its name stays taken.
void rte_intr_instance_free(struct rte_intr_handle *handle)
{
    if (is_closing && accept_peer && handle) {
        // DPDK frees a copy of the handle as it removes the callback.
        is_closing = false;
        int removed;
        while ((removed = DPDKS_OWN(rte_intr_callback_unregister)(handle, accept_peer, (void *)-1)) == -EAGAIN)
            usleep(100);
        if (removed > 0)
            close(rte_intr_fd_get(handle));
        is_closing = true;
    }
    DPDKS_OWN(rte_intr_instance_free)(handle);
}

// A client would wait for ever at a server that is frozen, and the control thread with it.
int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t length)
{
    if (is_starting)
        setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){.tv_usec = 10000}, sizeof(struct timeval));
    return syscall(SYS_connect, socket, address.__sockaddr__, length);
}
