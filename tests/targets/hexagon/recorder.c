/* Stands in for the hexagon_nn library: it prints each call as a line of JSON. */
#include <stdio.h>

#include "model.h"

typedef struct {
    uint32_t batches, height, width, depth;
    unsigned char *data;
    int capacity;
    uint32_t valid, unused;
} tensordef;

static const char *failing = "";

static int called(const char *name, int graph)
{
    printf("{\"call\": \"%s\", \"graph\": %d}\n", name, graph);
    return name[0] == failing[0] ? -7 : 0;
}

static void print_words(const char *key, const uint32_t *words, int count)
{
    printf(", \"%s\": [", key);
    for (int i = 0; i < count; i++)
        printf("%s%u", i ? ", " : "", (unsigned)words[i]);
    printf("]");
}

int hexagon_nn_config(void) { return called("config", 0); }
int hexagon_nn_init(int *graph) { return called("init", *graph = 42); }
int hexagon_nn_prepare(int graph) { return called("prepare", graph); }
int hexagon_nn_teardown(int graph) { return called("teardown", graph); }

int hexagon_nn_append_const_node(int graph, uint32_t id, uint32_t b, uint32_t h, uint32_t w,
                                 uint32_t d, const unsigned char *data, int n_bytes)
{
    const uint32_t shape[] = {b, h, w, d};
    printf("{\"call\": \"const\", \"graph\": %d, \"id\": %u", graph, (unsigned)id);
    print_words("shape", shape, 4);
    printf(", \"data\": \"");
    for (int i = 0; i < n_bytes; i++)
        printf("%02x", data[i]);
    printf("\"}\n");
    return 0;
}

/* An input is 2 words and an output 12, so their layout is checked too. */
int hexagon_nn_append_node(int graph, uint32_t id, uint32_t op, int padding, const uint32_t *inputs,
                           int n_inputs, const uint32_t *outputs, int n_outputs)
{
    printf("{\"call\": \"node\", \"graph\": %d, \"id\": %u", graph, (unsigned)id);
    printf(", \"op\": %u, \"padding\": %d", (unsigned)op, padding);
    print_words("inputs", inputs, 2 * n_inputs);
    print_words("outputs", outputs, 12 * n_outputs);
    printf("}\n");
    return 0;
}

static void print_tensors(const tensordef *tensors, int count)
{
    for (const tensordef *t = tensors; t < tensors + count; t++) {
        const uint32_t words[] = {t->batches, t->height,   t->width,
                                  t->depth,   t->capacity, t->data[0]};
        printf("{\"call\": \"tensor\"");
        print_words("words", words, 6);
        printf("}\n");
    }
}

int hexagon_nn_execute_new(int graph, const tensordef *in, int n_in, tensordef *out, int n_out)
{
    print_tensors(in, n_in);
    print_tensors(out, n_out);
    return called("execute", graph);
}

/* The argument names a call that is to fail. Each buffer starts with a mark of its own. */
int main(int argc, char **argv)
{
    static unsigned char marks[] = {10, 11, 20, 21};
    const void *inputs[] = {&marks[0], &marks[1]};
    void *outputs[] = {&marks[2], &marks[3]};
    int32_t graph;
    if (argc > 1)
        failing = argv[1];
    fputs(MODEL_INPUT_0_NAME, stderr);
    if (model_init(&graph) != 0)
        return 3;
    return model_run(graph, inputs, outputs) || model_teardown(graph);
}
