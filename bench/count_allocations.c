// Preloaded into a process, counts what it asks of glibc's allocator and of anonymous mmap.
#include <errno.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* memory, size_t size);
void* __libc_memalign(size_t alignment, size_t size);

_Atomic size_t allocated_bytes;
_Atomic size_t allocation_count;

static void* counted(void* memory, size_t size) {
  allocated_bytes += size;
  ++allocation_count;
  return memory;
}

void* malloc(size_t size) { return counted(__libc_malloc(size), size); }
void* calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size), count * size); }
void* realloc(void* memory, size_t size) { return counted(__libc_realloc(memory, size), size); }
void* aligned_alloc(size_t alignment, size_t size) { return counted(__libc_memalign(alignment, size), size); }

int posix_memalign(void** memory, size_t alignment, size_t size) {
  *memory = aligned_alloc(alignment, size);
  return *memory ? 0 : ENOMEM;
}

void* mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  void* memory = (void*)syscall(SYS_mmap, address, size, protection, flags, file, offset);
  return flags & MAP_ANONYMOUS ? counted(memory, size) : memory;
}
