"""Measures how often captions name their image's scene class on RSICD's test split."""

import argparse
import csv
import json
import re
import statistics
from pathlib import Path

from rsic_jax.data.annotations import read_annotations

# The classes that captions do not spell as the data set does.
PATTERN_BY_CLASS = {
    "airport": "airport|plane|aircraft",
    "bare land": "bare ?land",
    "baseball field": "baseball",
    "dense residential": "residential",
    "farmland": "farm",
    "industrial": "industrial|factor",
    "medium residential": "residential",
    "playfields": "playground|(football|soccer|basketball|baseball) (field|court)",
    "port": r"\bport|harbou?r|wharf",
    "railway station": "station",
    "park": r"parks?\b",
    "sparse residential": "residential",
    "storage tanks": "tank",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="RSICD")
    parser.add_argument("classes", type=Path, help="a CSV file of each image's filename and class")
    parser.add_argument("predictions", type=Path, help="from `rsic evaluate --output`")
    args = parser.parse_args()
    class_by_filename = dict(csv.reader(args.classes.read_text().splitlines()))
    predictions = {x["image_id"]: x["caption"] for x in json.loads(args.predictions.read_text())}
    prediction_matches, reference_matches = [], []
    for example in read_annotations(args.data).get_split("test"):
        scene_class = class_by_filename[example.filename]
        pattern = re.compile(PATTERN_BY_CLASS.get(scene_class, scene_class), re.IGNORECASE)
        prediction_matches.append(bool(pattern.search(predictions[example.id])))
        reference_matches += [bool(pattern.search(caption)) for caption in example.captions]
    print(f"Predictions: {statistics.mean(prediction_matches):.1%}")
    print(f"References: {statistics.mean(reference_matches):.1%}")


if __name__ == "__main__":
    main()
