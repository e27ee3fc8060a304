//! Labelled grey-scale images, read from files or generated.

mod generated;
mod idx;

/// A training set and a test set with the same image size. Neither is empty.
pub struct Dataset {
    /// The training set.
    pub train: Images,
    /// The test set.
    pub test: Images,
}

/// One byte per pixel, with the images stored consecutively.
#[derive(Debug, PartialEq)]
pub struct Images {
    /// Rows per image.
    pub height: usize,
    /// Pixels per row.
    pub width: usize,
    /// The class of each image.
    pub labels: Vec<u8>,
    pixels: Vec<u8>,
}

/// The input of one step: a row of features for each label.
#[derive(Clone)]
pub struct Batch<'a> {
    /// The source of the features.
    pub rows: Rows<'a>,
    /// The class of each row.
    pub labels: Vec<u32>,
}

/// The source of a batch's features.
#[derive(Clone)]
pub enum Rows<'a> {
    /// Precomputed features in row-major order.
    Features(&'a [f32]),
    /// Images, whose pixels are scaled to between 0 and 1.
    Pixels(Vec<&'a [u8]>),
}

impl Batch<'_> {
    /// The number of rows and of features in each.
    pub fn get_shape(&self) -> [usize; 2] {
        let len = match &self.rows {
            Rows::Features(features) => features.len() / self.labels.len(),
            Rows::Pixels(images) => images[0].len(),
        };
        [self.labels.len(), len]
    }

    /// Writes the features to `output`, which has the batch's shape.
    pub fn write_features(&self, output: &mut [f32]) {
        match &self.rows {
            Rows::Features(features) => output.copy_from_slice(features),
            Rows::Pixels(images) => {
                for (row, image) in output.chunks_mut(self.get_shape()[1]).zip(images) {
                    row.iter_mut()
                        .zip(*image)
                        .for_each(|(output, &pixel)| *output = f32::from(pixel) / 255.0);
                }
            }
        }
    }

    /// The features in a new vector.
    pub fn collect_features(&self) -> Vec<f32> {
        let mut features = vec![0.0; self.get_shape().iter().product()];
        self.write_features(&mut features);
        features
    }
}

impl Dataset {
    /// The maximum label plus one.
    pub fn count_classes(&self) -> usize {
        let labels = self.train.labels.iter().chain(&self.test.labels);
        labels.max().map_or(0, |&max_label| usize::from(max_label) + 1)
    }
}

impl Images {
    /// The images at `indices`, which must not be empty.
    pub fn get_batch(&self, indices: &[usize]) -> Batch<'_> {
        let len = self.height * self.width;
        let images = indices.iter().map(|index| &self.pixels[index * len..][..len]).collect();
        Batch {
            rows: Rows::Pixels(images),
            labels: indices.iter().map(|&index| self.labels[index].into()).collect(),
        }
    }
}
