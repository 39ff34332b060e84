/* Runs a model on each sample of input.bin. output.bin gets the outputs, and then as 64-bit
 * numbers: the self-test's verdict, and the ticks of the first run, in all and by layer. */
#include <string.h>

#include "machine.h"
#include "ports.h"

static uint8_t arena[CONSTANT(ARENA_BYTES)] __attribute__((aligned(16)));
static const int input_sizes[] = {INPUT_SIZES}, output_sizes[] = {OUTPUT_SIZES};
static uint64_t ticks[1 + CONSTANT(LAYERS)], first_ticks[1 + CONSTANT(LAYERS)], mark;

void FUNCTION(profile)(int layer)
{
    ticks[1 + layer] += machine_ticks() - mark;
    mark = machine_ticks();
}

int main(void)
{
    memset(arena, 0x5A, sizeof arena); /* nothing may rely on zeros */
    FUNCTION(reset)(arena);
    for (int sample = 0; sample < SAMPLES; sample++) {
        for (int i = 0; input_sizes[i] >= 0; i++) {
            machine_read(FUNCTION(input)(arena, i), input_sizes[i]);
        }
        const uint64_t start = mark = machine_ticks();
        FUNCTION(run)(arena);
        ticks[0] = machine_ticks() - start;
        if (sample == 0) {
            memcpy(first_ticks, ticks, sizeof ticks);
        }
        for (int i = 0; output_sizes[i] >= 0; i++) {
            machine_write(FUNCTION(output)(arena, i), output_sizes[i]);
        }
    }
    const uint64_t verdict = (uint64_t)FUNCTION(self_test)(arena);
    machine_write(&verdict, sizeof verdict);
    machine_write(first_ticks, sizeof first_ticks);
    return 0;
}
