/* Calls two exported models from several threads and a forked child, and prints their outputs. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cnn.h"
#include "decoder.h"

enum { THREADS = 4, STEPS = 40 };
static cnn_session* shared;
static float images[THREADS][3 * 32 * 32], logits[THREADS][THREADS][10], last[THREADS][16];

static void classify(int number) {
  /* The memory is just large enough, so that the sanitiser sees any access past it. */
  size_t given = (number + 1) * sizeof *images, made = (number + 1) * sizeof **logits;
  tvmsched_tensor input = {malloc(given), given, "float32", 4, {number + 1, 3, 32, 32}};
  tvmsched_tensor output = {malloc(made), made, NULL, 0, {0}};
  memcpy(input.data, images, given);
  assert(!cnn_run(shared, &input, &output, NULL));
  memcpy(logits[number], output.data, made);
  free(input.data);
  free(output.data);
}

static void* work(void* given) {
  int number = (int)(size_t)given;
  decoder_session* own;
  assert(!decoder_open_session(&own, 2, NULL));
  for (int step = 0; step < STEPS; step++) {
    int64_t id = (step + number) % 20;
    tvmsched_tensor input = {&id, sizeof id, "int64", 2, {1, 1}};
    tvmsched_tensor output = {last[number], sizeof *last, "float32", 0, {0}};
    assert(!decoder_run(own, &input, &output, NULL));
    classify(number);
  }
  decoder_close_session(own);
  return NULL;
}

int main(void) {
  tvmsched_error error;
  if (cnn_open_session(&shared, 3, &error)) return printf("%d: %s", error.code, error.message), 1;
  assert(fread(images, sizeof images, 1, stdin) == 1);
  pthread_t threads[THREADS];
  for (size_t i = 0; i < THREADS; i++) pthread_create(threads + i, NULL, work, (void*)i);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  int status;
  if (!fork()) classify(3), cnn_close_session(shared), _exit(0);
  assert(wait(&status) > 0 && !status);
  cnn_close_session(shared);
  fwrite(logits, sizeof logits, 1, stdout);
  fwrite(last, sizeof last, 1, stdout);
  return 0;
}
