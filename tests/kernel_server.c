// Runs kernels for kernel_client.py, in a program that may be built for another processor or with sanitizers.
//
// A request is a name, some buffers, and the places in them that point to others. Each buffer gets memory of exactly
// its size. The answer is what the kernel returned, and the buffers as it left them.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// On x86 and Arm, whole numbers and floats are passed apart, and spare ones are ignored. So one type fits any kernel.
#define EIGHT(at) (at)[0], (at)[1], (at)[2], (at)[3], (at)[4], (at)[5], (at)[6], (at)[7]
#define EIGHT_OF(type) type, type, type, type, type, type, type, type
typedef long kernel(EIGHT_OF(long), EIGHT_OF(long), EIGHT_OF(long), EIGHT_OF(double));

// The next `size` bytes of the request.
static void *receive(size_t size) {
    void *bytes = malloc(size);
    if (fread(bytes, 1, size, stdin) != size) {
        _Exit(0);
    }
    return bytes;
}

int main(void) {
    for (;;) {
        struct {
            char name[48];
            long buffers, links;
        } *request = receive(sizeof *request);
        long *sizes = receive(request->buffers * sizeof *sizes);
        struct {
            long buffer, offset, target;
        } *links = receive(request->links * sizeof *links);
        char *buffers[request->buffers];
        for (long each = 0; each < request->buffers; each++) {
            buffers[each] = receive(sizes[each]);
        }
        for (long each = 0; each < request->links; each++) {
            memcpy(buffers[links[each].buffer] + links[each].offset, buffers + links[each].target, sizeof(char *));
        }
        kernel *run = dlsym(dlopen(NULL, RTLD_LAZY), request->name);
        long *words = (long *)buffers[0];
        long result = run(EIGHT(words), EIGHT(words + 8), EIGHT(words + 16), EIGHT((double *)(words + 24)));
        fwrite(&result, sizeof result, 1, stdout);
        for (long each = 0; each < request->buffers; each++) {
            fwrite(buffers[each], 1, sizes[each], stdout);
            free(buffers[each]);
        }
        fflush(stdout);
        free(request), free(sizes), free(links);
    }
}
