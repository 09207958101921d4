/* A program with no Python that runs a TFLite model on the delegate, through TFLite's C library:
 *
 *     tflite_host (classic | opaque) DELEGATE MODEL ROWS SETTINGS < input > output
 *
 * It sets the first input's first size to ROWS. SETTINGS is a file of TFLiteSettings, for the opaque delegate. */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

void *TfLiteModelCreateFromFile(const char *), *TfLiteInterpreterOptionsCreate(void);
void *TfLiteInterpreterCreate(void *, void *), *TfLiteTensorData(void *);
void *TfLiteInterpreterGetInputTensor(void *, int), *TfLiteInterpreterGetOutputTensor(void *, int);
void TfLiteInterpreterOptionsAddDelegate(void *, void *), TfLiteInterpreterDelete(void *);
int TfLiteInterpreterResizeInputTensor(void *, int, const int *, int), TfLiteInterpreterAllocateTensors(void *);
int TfLiteInterpreterInvoke(void *), TfLiteTensorNumDims(void *), TfLiteTensorDim(void *, int);
size_t TfLiteTensorByteSize(void *);

struct plugin {
    void *(*create)(const void *settings);
    void (*destroy)(void *);
};

struct stable_delegate {
    const char *abi_version, *name, *version;
    const struct plugin *plugin;
};

int main(int argc, char **argv) {
    EXPECT(argc == 6);
    void *library = dlopen(argv[2], RTLD_NOW | RTLD_LOCAL), *delegate;
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    void (*destroy)(void *);
    if (!strcmp(argv[1], "classic")) {
        void *(*create)(const char **, const char **, size_t, void *) = dlsym(library, "tflite_plugin_create_delegate");
        delegate = create((const char *[]){"logging-severity"}, (const char *[]){"info"}, 1, NULL);
        destroy = dlsym(library, "tflite_plugin_destroy_delegate");
    } else {
        const struct stable_delegate *stable = dlsym(library, "TFL_TheStableDelegate");
        EXPECT(!strcmp(stable->abi_version, "1.0.0") && !strcmp(stable->name, "corten"));
        static uint32_t settings[256];
        EXPECT(fread(settings, 1, sizeof settings, fopen(argv[5], "rb")));
        delegate = stable->plugin->create((char *)settings + settings[0]);
        destroy = stable->plugin->destroy;
    }
    EXPECT(delegate);

    void *options = TfLiteInterpreterOptionsCreate();
    TfLiteInterpreterOptionsAddDelegate(options, delegate);
    void *interpreter = TfLiteInterpreterCreate(TfLiteModelCreateFromFile(argv[3]), options);
    EXPECT(interpreter && !TfLiteInterpreterAllocateTensors(interpreter));
    void *input = TfLiteInterpreterGetInputTensor(interpreter, 0);
    int sizes[8] = {atoi(argv[4])}, rank = TfLiteTensorNumDims(input);
    for (int axis = 1; axis < rank; axis++) sizes[axis] = TfLiteTensorDim(input, axis);
    EXPECT(!TfLiteInterpreterResizeInputTensor(interpreter, 0, sizes, rank));
    EXPECT(!TfLiteInterpreterAllocateTensors(interpreter));

    input = TfLiteInterpreterGetInputTensor(interpreter, 0);
    EXPECT(fread(TfLiteTensorData(input), TfLiteTensorByteSize(input), 1, stdin));
    EXPECT(!TfLiteInterpreterInvoke(interpreter));
    void *output = TfLiteInterpreterGetOutputTensor(interpreter, 0);
    fwrite(TfLiteTensorData(output), TfLiteTensorByteSize(output), 1, stdout);

    TfLiteInterpreterDelete(interpreter);
    destroy(delegate);
    /* The pool's threads are still inside the library. */
    EXPECT(!dlclose(library) && dlopen(argv[2], RTLD_NOW | RTLD_NOLOAD));
    return 0;
}
