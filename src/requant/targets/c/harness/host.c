/* A computer with a C library. It counts no instructions. */
#include <stdio.h>
#include <stdlib.h>

#include "machine.h"

void machine_read(void *to, int bytes)
{
    static FILE *file;
    file = file ? file : fopen("input.bin", "rb");
    if (!file || fread(to, 1, (size_t)bytes, file) != (size_t)bytes) {
        exit(EXIT_FAILURE);
    }
}

void machine_write(const void *from, int bytes)
{
    static FILE *file;
    file = file ? file : fopen("output.bin", "wb");
    if (!file || fwrite(from, 1, (size_t)bytes, file) != (size_t)bytes) {
        exit(EXIT_FAILURE);
    }
}

uint64_t machine_ticks(void)
{
    return 0;
}
