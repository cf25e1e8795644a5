"""Checks the layout of a matplotlib figure for legibility."""

from itertools import combinations
from unittest import mock

from matplotlib.text import Text

MAX_WIDTH_INCHES = 12
MIN_FONT_SIZE = 8


def measure_text_boxes(figure):
    """Return the bounding box of each visible, non-blank text that `figure` draws."""
    text_boxes = {}
    original_draw = Text.draw

    def draw_and_record(text, renderer):
        """Draw `text`, and record its bounding box if it is visible and not blank."""
        original_draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            text_boxes[text] = text.get_window_extent(renderer)

    with mock.patch.object(Text, "draw", draw_and_record):
        figure.draw_without_rendering()
    return text_boxes


def find_layout_errors(figure):
    """Return a message if `figure` is too wide, and one for each text that is too small, clipped or overlapping."""
    text_boxes = measure_text_boxes(figure)
    figure_box = figure.bbox.padded(1)
    errors = []
    if figure.get_figwidth() > MAX_WIDTH_INCHES:
        errors.append(f"the figure is wider than {MAX_WIDTH_INCHES} inches")
    for text, box in text_boxes.items():
        if text.get_fontsize() < MIN_FONT_SIZE:
            errors.append(f"{text} is smaller than {MIN_FONT_SIZE} points")
        if not (figure_box.contains(*box.min) and figure_box.contains(*box.max)):
            errors.append(f"{text} extends outside the figure")
    for first, second in combinations(text_boxes, 2):
        if text_boxes[first].overlaps(text_boxes[second]):
            errors.append(f"{first} overlaps {second}")
    return errors
