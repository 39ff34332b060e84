/* A bare Cortex-M under an emulator: start-up, SysTick for a clock, and semihosting for files.
 * The emulator loads the program into cleared RAM, so there is nothing to copy or to zero. */
#include <string.h>

#include "machine.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CPACR REGISTER(0xE000ED88)
#define SYST_CSR REGISTER(0xE000E010)
#define SYST_RVR REGISTER(0xE000E014)
#define SYST_CVR REGISTER(0xE000E018)

enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5 };
enum { APPLICATION_EXIT = 0x20026, RUN_TIME_ERROR = 0x20023 };
enum { PERIOD = 1 << 24 };

int main(void);
extern char memory_end[];

static volatile uint32_t periods;
static uintptr_t input, output;

static uintptr_t semihost(uintptr_t operation, uintptr_t argument)
{
    register uintptr_t r0 __asm__("r0") = operation;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void fail(void)
{
    semihost(SYS_EXIT, RUN_TIME_ERROR);
}

static uintptr_t open_file(const char *name, uintptr_t mode)
{
    const uintptr_t arguments[] = {(uintptr_t)name, mode, strlen(name)};
    return semihost(SYS_OPEN, (uintptr_t)arguments);
}

static void transfer(uintptr_t operation, uintptr_t file, const void *data, int bytes)
{
    const uintptr_t arguments[] = {file, (uintptr_t)data, (uintptr_t)bytes};
    if (bytes && semihost(operation, (uintptr_t)arguments)) {
        fail();
    }
}

void machine_read(void *to, int bytes)
{
    transfer(SYS_READ, input, to, bytes);
}

void machine_write(const void *from, int bytes)
{
    transfer(SYS_WRITE, output, from, bytes);
}

/* The counter falls, and interrupts as it reaches 0, which thus starts a period. */
uint64_t machine_ticks(void)
{
    uint32_t before, left;
    do {
        before = periods;
        left = SYST_CVR;
    } while (before != periods);
    return (uint64_t)before * PERIOD + (PERIOD - left) % PERIOD;
}

static void tick(void)
{
    periods++;
}

void reset(void)
{
    CPACR |= 0xF << 20; /* floating point, and Helium with it */
    __asm__ volatile("dsb\n\tisb" ::: "memory");
    SYST_RVR = PERIOD - 1;
    SYST_CVR = 0;
    SYST_CSR = 7; /* on, interrupting, from the processor's clock */
    input = open_file("input.bin", READ_BINARY);
    output = open_file("output.bin", WRITE_BINARY);
    semihost(SYS_EXIT, main() ? RUN_TIME_ERROR : APPLICATION_EXIT);
}

/* The other faults are off, and so escalate to a hard fault. */
__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*reset)(void), (*nmi)(void), (*hard_fault)(void), (*unused[11])(void), (*tick)(void);
} vectors = {memory_end, reset, fail, fail, {0}, tick};
