/* Classifies an image with an exported ResNet-50, with no Python and no TVM.
 *
 *   tvmsched compile resnet50.onnx -o resnet50.so
 *   cc -O2 -I. tutorials/classify.c ./resnet50.so -Wl,-rpath,'$ORIGIN' -o classify
 *   ./classify photo.ppm [labels.txt]
 *
 * ship_to_c.py does all of that for a pretrained model and any kind of image.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "resnet50.h"

enum { SIDE = 224, CLASSES = 1000, SHOWN = 5, CALLS = 21, LARGEST = 16384 };

static float image[3][SIDE][SIDE], scores[CLASSES];

static void quit(const char* what, const char* why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(1);
}

/* Read the next number of a PPM's header, where a comment may stand before it. */
static int header_number(FILE* file) {
  int number = 0;
  char mark = 0;
  while (fscanf(file, " %c", &mark) == 1 && mark == '#')
    if (fscanf(file, "%*[^\n]") == EOF) return 0;
  return ungetc(mark, file) != EOF && fscanf(file, "%6d", &number) == 1 ? number : 0;
}

/* Average the middle square of a picture down to the model's size, and normalise it. */
static void read_image(const char* path) {
  static const float mean[] = {0.485f, 0.456f, 0.406f}, spread[] = {0.229f, 0.224f, 0.225f};
  FILE* file = fopen(path, "rb");
  if (!file) quit(path, "it can't be opened");
  if (fgetc(file) != 'P' || fgetc(file) != '6') quit(path, "convert it to a binary PPM");
  int width = header_number(file), height = header_number(file), white = header_number(file);
  if (width < 1 || height < 1 || width > LARGEST || height > LARGEST || white != 255)
    quit(path, "it must have 8 bits a colour, and at most 16384 pixels a side");
  size_t count = (size_t)width * height;
  unsigned char(*pixels)[width][3] = malloc(3 * count);
  if (!pixels || fgetc(file) == EOF || fread(pixels, 3, count, file) != count)
    quit(path, "it is cut short");
  int side = width < height ? width : height, top = (height - side) / 2, left = (width - side) / 2;
  for (int c = 0; c < 3; c++)
    for (int y = 0; y < SIDE; y++)
      for (int x = 0; x < SIDE; x++) {
        float sum = 0, terms = 0;
        for (int i = y * side / SIDE; i * SIDE < (y + 1) * side; i++)
          for (int j = x * side / SIDE; j * SIDE < (x + 1) * side; j++, terms++)
            sum += pixels[top + i][left + j][c];
        image[c][y][x] = (sum / terms / 255 - mean[c]) / spread[c];
      }
  free(pixels);
  fclose(file);
}

static void print_best(const char* labels) {
  static char names[CLASSES][256];
  FILE* file = labels ? fopen(labels, "r") : NULL;
  if (labels && !file) quit(labels, "it can't be opened");
  for (int i = 0; file && i < CLASSES && fgets(names[i], sizeof *names, file); i++)
    names[i][strcspn(names[i], "\r\n")] = 0;
  if (file) fclose(file);
  for (int shown = 0; shown < SHOWN; shown++) {
    int best = 0;
    for (int i = 0; i < CLASSES; i++) best = scores[i] > scores[best] ? i : best;
    printf("%3d %9.5f  %s\n", best, scores[best], names[best]);
    scores[best] = -INFINITY;
  }
}

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static int compare(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) quit("usage", "classify IMAGE.ppm [LABELS.txt]");
  read_image(argv[1]);

  tvmsched_error error;
  resnet50_session* session;
  if (resnet50_open_session(&session, 0, &error)) quit("resnet50", error.message);
  tvmsched_tensor input = {image, sizeof image, "float32", 4, {1, 3, SIDE, SIDE}};
  tvmsched_tensor output = {.data = scores, .bytes = sizeof scores, .dtype = "float32"};
  double times[CALLS]; /* One call would do. The others are to time it. */
  for (int i = 0; i < CALLS; i++) {
    double began = milliseconds();
    if (resnet50_run(session, &input, &output, &error)) quit("resnet50", error.message);
    times[i] = milliseconds() - began;
  }
  resnet50_close_session(session);

  print_best(argv[2]);
  qsort(times, CALLS, sizeof *times, compare);
  printf("%.2f ms a call\n", times[CALLS / 2]);
  return 0;
}
