// Preloaded into VPP, which expects reserved huge pages: puts its heap and its buffers on transparent ones, and faults
// them in at once. The benchmark so gives VPP the memory that it would have in production, and reserves nothing.
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_buffer_pool(int fd)
{
    char link[32], target[64] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, target, sizeof target - 1) > 0 && strstr(target, "memfd:buffers");
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
    bool is_large = length >= 16 << 20 && protection & PROT_WRITE;
    // A memfd gets no transparent huge pages, and nothing shares the buffers here.
    if (is_large && fd >= 0 && is_buffer_pool(fd)) {
        flags = (flags & MAP_FIXED) | MAP_PRIVATE | MAP_ANONYMOUS;
        fd = -1;
        offset = 0;
    }
    void *mapping = (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
    if (is_large && fd < 0 && mapping != MAP_FAILED) {
        madvise(mapping, length, MADV_HUGEPAGE);
        madvise(mapping, length, MADV_POPULATE_WRITE);
    }
    return mapping;
}

void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap")));
