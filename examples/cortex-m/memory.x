/* The board has more. These are the sizes of a common Cortex-M4, which a model must then fit. */
MEMORY {
    FLASH : ORIGIN = 0x00000000, LENGTH = 512K
    RAM   : ORIGIN = 0x20000000, LENGTH = 128K
}
