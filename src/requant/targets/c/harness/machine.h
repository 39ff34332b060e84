/* What main.c needs of a machine. A failure ends the program. */
#include <stdint.h>

void machine_read(void *to, int bytes);         /* from input.bin */
void machine_write(const void *from, int bytes); /* to output.bin */
uint64_t machine_ticks(void);
