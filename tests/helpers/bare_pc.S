// All that a program needs on a PC without an operating system, for emulators.py.

#ifdef ROM
// 2 MB that end at 4 GB. The last 64 kB show at 0xF0000 too, and the processor starts at their end.
        .incbin "program.bin"
        .org 0x1F0000
        .code16
        .globl _start
_start: lgdtl %cs:descriptor - _start
        movl $0x2003, 0x1000            // page tables: the first and the fourth GB, as they are
        movl $0x83, 0x2000
        movl $0xC0000083, 0x2018
        mov $0x1000, %eax
        mov %eax, %cr3
        mov $0x40620, %eax              // OSXSAVE, OSXMMEXCPT, OSFXSR, PAE
        mov %eax, %cr4
        mov $0xC0000080, %ecx           // long mode
        rdmsr
        or $0x100, %eax
        wrmsr
        mov $0x80000033, %eax           // paging, protection, and a floating-point unit
        mov %eax, %cr0
        ljmpl $8, $0xF0000 + load - _start
        .code64
load:   mov $0xFFE00000, %esi
        mov $0x200000, %edi
        mov $0x1F0000 / 8, %ecx
        rep movsq
        mov $0x200000, %eax
        jmp *%rax
segments:
        .quad 0, 0x00209B0000000000
descriptor:
        .word 15
        .long 0xF0000 + segments - _start
        .org 0x1FFFF0
        .code16
        ljmp $0xF000, $0
        .org 0x200000

#else
        .globl _start, write
_start: mov $0x200000, %esp
        xor %ecx, %ecx                  // switch on the registers of SSE, AVX and AVX-512
        xor %edx, %edx
        mov $0xE7, %eax
        xsetbv
        mov $0x3FB, %dx                 // the serial port, with 8 bits to a byte
        mov $3, %al
        out %al, %dx
        call main
        call drain
        mov $shutdown, %esi
        mov $8, %ecx
        mov $0x8900, %dx
        rep outsb

write:  mov %rdx, %rcx
        mov %rdx, %r8
1:      jrcxz 2f
        call drain
        mov $0x3F8, %dx
        outsb
        dec %rcx
        jmp 1b
2:      mov %r8, %rax
        ret

drain:  mov $0x3FD, %dx
        in %dx, %al
        test $0x40, %al
        jz drain
        ret

shutdown:
        .ascii "Shutdown"
#endif

        .section .note.GNU-stack
