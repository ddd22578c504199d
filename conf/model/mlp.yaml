# Two dense layers of 200 units.
_target_: fedbench.models.settings.Classifier
hidden: [200, 200]
