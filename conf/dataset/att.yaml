# AT&T faces; only the victim's images show glasses. From att_faces/ in the data directory or else downloaded.
# Credit: AT&T Laboratories Cambridge; F. Samaria and A. Harter, IEEE WACV 1994.
_target_: fedbench.data.settings.Faces
url: https://www.cl.cam.ac.uk/Research/DTG/attarchive/pub/data/att_faces.zip
pixels_sha256: 2e4844a9f4fa4397058f69d6208047170f2e9d399cda18b55c1e8d28f0a83431
size: 64  # the center crop is resized to this
partition: natural  # of the other clients' subjects: natural, iid, dirichlet or classes
classes_per_client: 2
alpha: 0.5  # concentration of the Dirichlet partition
subjects_per_client: 2
test_per_subject: 2  # of each subject's ten images
public_subjects: 5  # the server's auxiliary images
shared_subjects: []  # the victim holds these subjects with glasses, and other clients hold them without
spare_classes: 0  # model outputs that no image belongs to
suggested: {rounds: 60, lr: 0.004, batch_size: 8}

# Who wears glasses, as labeled in R. Garreta and G. Moncecchi, "Learning scikit-learn: Machine Learning in
# Python" (Packt, 2013), chapter 2.
always_glasses: [2, 6, 14, 27, 28, 31, 34, 37]
sometimes_glasses:  # subject: the images with glasses
  4: [1, 2, 3, 8, 9]
  7: [4, 5, 10]
  13: [1, 2, 5, 6, 7, 8, 9, 10]
  17: [1, 2, 5, 6, 7, 8, 9, 10]
  19: [1, 2, 3, 6, 10]
  20: [1, 2, 3, 5, 7, 8, 9, 10]
  36: [9, 10]
