/* The vectors at 0, and all else in the board's largest RAM, with the stack at its top.
 * The command line defines memory_start and memory_end. */
ENTRY(reset)

SECTIONS
{
    .vectors 0 : { KEEP(*(.vectors)) }
    .text memory_start : { *(.text*) *(.rodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .data ALIGN(4096) : { *(.data*) }
    .bss : { *(.bss*) *(COMMON) }
    ASSERT(. + 0x4000 <= memory_end, "the board's memory is full")
}
