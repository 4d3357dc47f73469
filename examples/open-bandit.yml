# The Open Bandit sample (ZOZO Research; Saito et al., arXiv:2008.07146), from github.com/st-tech/zr-obp.
# GME_DATA is the folder that holds open-bandit/. Run with --date 2019-11-30.
# Its 10,000 impressions hold under 50 clicks: enough to run, but too few to judge a model, as the night will say.
warehouse: warehouse-open-bandit
impressions:
  path: ${GME_DATA}/open-bandit/all.csv
  ad_id: item_id
  time: timestamp
  label: click
  features:
    position: category
    user_feature_0: category
    user_feature_1: category
    user_feature_2: category
    user_feature_3: category
    user-item_affinity_0: number
ads:
  path: ${GME_DATA}/open-bandit/item_context.csv
  attributes: {item_feature_0: number, item_feature_1: category, item_feature_2: category, item_feature_3: category}
split: {threshold: 120}
